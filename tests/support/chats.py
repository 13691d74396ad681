"""Tiny chat models, and chats that are none of those that bitkiln probes a template with."""

from contextlib import suppress

from jinja2 import TemplateError

from support import families, tiny


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


SYSTEM = [{"role": "system", "content": 'Answer in "Welsh".\nBe brief.'}]
SEVERAL = turns("2 < 3?", "Yes: {{ 2 }} & so on.", "¿Y 火?", "Sí.\n\nClaro.", "Why?")
PLAIN = (turns("Hello"), SYSTEM + turns("Hello"), SEVERAL, SYSTEM + SEVERAL)
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    },
}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CALLED = [
    *turns("Is it cold?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Sleet"},
]


def tokenizer(template, specials=()):
    """It adds a first token to every text, as many do."""
    found = tiny.tokenizer()
    found.add_tokens(list(specials), special_tokens=True)
    found.chat_template, found.add_bos_token = template, "<|turn>" not in template
    if not found.add_bos_token:
        # Gemma 4's first token, which Ollama's renderer spells out.
        found.add_special_tokens({"bos_token": "<bos>"})
    return found


def save(folder, tokenizer, family="llama3", **changes):
    families.save(folder, family, tokenizer, **{"max_position_embeddings": 32768} | changes)
    return folder


def prompt(tokenizer, chat, **variables):
    """transformers' prompt. None for a chat that the template refuses."""
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]
    for form in (chat, parts):
        with suppress(TemplateError, TypeError):
            options = {"tokenize": False, "add_generation_prompt": True, **variables}
            if chat[-1]["content"].strip() in (
                text := tokenizer.apply_chat_template(form, **options)
            ):
                return text
    return None
