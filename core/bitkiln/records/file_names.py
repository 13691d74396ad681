"""The files that bitkiln adds to an output."""

import re

CARD_FILE = "README.md"
ERROR_PLOT = "bitkiln-error.png"
BITS_PLOT = "bitkiln-bits.png"
SIZES_PLOT = "bitkiln-sizes.png"
PLOTS = (ERROR_PLOT, BITS_PLOT, SIZES_PLOT)
MODELFILE, HUB_TEMPLATE, HUB_PARAMS = "Modelfile", "template", "params"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)


def is_run_file(name: str) -> bool:
    """Whether it tells Ollama how to run a model. Among several types, each has its Modelfile."""
    return name in (HUB_TEMPLATE, HUB_PARAMS) or name.partition(".")[0] == MODELFILE


def gguf_parts(file: str) -> list[str]:
    """All files of the model that this GGUF file is a part of, or else this one alone."""
    count = max(int(split[2]), 1) if (split := _PART.search(file)) else 1
    return [_PART.sub(rf"-{number + 1:05}-of-\2\3", file) for number in range(count)]


def unsplit_name(file: str) -> str:
    return _PART.sub(r"\3", file)
