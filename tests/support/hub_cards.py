"""The loopback Hub's card validator: the real one's kinds of rule, with shorter lists."""

import re

import yaml

_PATTERNS = {
    "license": r"apache-2\.0|mit|bsd-3-clause|cc-by(-nc)?(-sa|-nd)?-4\.0|gemma|llama3(\.\d)?|other",
    "license_name": r"[a-z0-9.-]+",
    "license_link": r"https://\S+|LICENSE(\.md)?",
    "language": r"[a-z]{2,3}|code|multilingual",
    "pipeline_tag": r"[a-z]+(-[a-z]+)+|translation|summarization",
    "base_model": r"[\w.-]+(/[\w.-]+)?",
    "base_model_relation": r"adapter|merge|quantized|finetune",
    "library_name": r".+",
    "tags": r".+",
}
_LISTS = ("license", "language", "base_model", "tags")


def card_errors(card):
    front = re.match(r"---\r?\n(.*?)\r?\n---", card, re.DOTALL)
    try:
        metadata = (front and yaml.safe_load(front[1])) or {}
    except yaml.YAMLError as error:
        return [str(error)]
    if not isinstance(metadata, dict):
        return ["The metadata must be a mapping"]
    return [
        f'"{key}" with value "{item}" is not valid'
        for key, value in metadata.items()
        if key in _PATTERNS
        for item in (value if isinstance(value, list) and key in _LISTS else [value])
        if not (isinstance(item, str) and re.fullmatch(_PATTERNS[key], item))
    ]
