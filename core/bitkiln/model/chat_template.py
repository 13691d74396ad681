"""A model's chat template, rendered as transformers renders it."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

Chat = Sequence[Mapping[str, Any]]

# llama.cpp parses this test's argument only in brackets.
_BARE_TEST = re.compile(r"(\bis (?:not )?sameas) (true|false|none)\b")
_QUESTION = {"role": "user", "content": "How hot is it?"}
_ANSWER = {"role": "assistant", "content": "Very hot."}
# By variable: Jinja that gives it llama.cpp's value, and Jinja that gives it transformers'.
_OTHER_VARIABLES = {
    "tools": (
        "{% set tools = unset %}\n",
        "{% if tools is not defined %}{% set tools = none %}{% endif %}\n",
    ),
    "date_string": (
        '{% set date_string = strftime_now("%d %b %Y") %}\n',
        "{% set date_string = unset %}\n",
    ),
}


class ChatTemplate:
    """`processor_template` is the one in chat_template.json, for a tokenizer that has none."""

    def __init__(self, tokenizer: Any, processor_template: object = None) -> None:
        self._tokenizer = tokenizer
        found = tokenizer.chat_template or processor_template
        named = found if isinstance(found, Mapping) else {"default": found}
        self.texts = {name: text for name, text in named.items() if text and isinstance(text, str)}

    def __bool__(self) -> bool:
        return "default" in self.texts

    def render(
        self, chat: Chat, date: Mapping[str, str] | None = None, **variables: Any
    ) -> str | None:
        """The prompt for the next answer. None if the template refuses the chat.

        `date` has texts to show in place of today's, by strftime's directives.
        """
        filters = "".join(f'|replace("{old}", "{new}")' for old, new in (date or {}).items())
        macro = f"{{% macro strftime_now(f) %}}{{{{ f{filters} }}}}{{% endmacro %}}\n"
        return self._render(chat, self._takes_parts, variables, macro if date else "")

    def _render(
        self, chat: Chat, in_parts: bool, variables: Mapping[str, Any], prefix: str = ""
    ) -> str | None:
        if in_parts:
            chat = [{**t, "content": [{"type": "text", "text": t["content"]}]} for t in chat]
        text = self.texts.get("tool_use") if variables.get("tools") else None
        if not (text := text or self.texts.get("default")):
            return None
        options = {"chat_template": prefix + text, "tokenize": False}
        options |= {"add_generation_prompt": True, **variables}
        # A template is the source's own program, and may raise anything.
        with suppress(Exception):
            return str(self._tokenizer.apply_chat_template(list(chat), **options))
        return None

    @cached_property
    def _takes_parts(self) -> bool:
        """Some vision models read a message's content only as a list."""
        return _QUESTION["content"] not in (self._render([_QUESTION], False, {}) or "")

    def starts_with(self, token: str) -> bool | None:
        """None if no chat can be rendered."""
        prompt = self.render([_QUESTION])
        return prompt.startswith(token) if prompt else None

    def end_of_turn(self) -> int | None:
        """The special token that the template puts right after an answer."""
        whole = self.render([_QUESTION, _ANSWER], add_generation_prompt=False) or ""
        after = whole.partition(_ANSWER["content"])[2].lstrip()
        added = self._tokenizer.added_tokens_decoder.items()
        found = [(len(t.content), n) for n, t in added if t.special and after.startswith(t.content)]
        return int(max(found)[1]) if found else None

    def standalone(self, given: Mapping[str, str]) -> dict[str, str]:
        """The texts for llama.cpp, which has only the `given` tokens, such as `bos_token`.

        Each first sets those of its variables in which llama.cpp differs from transformers.
        """
        tokens = dict.fromkeys(given, "") | self._tokenizer.special_tokens_map
        lines = {
            role: f"{{% set {role} = {json.dumps(token, ensure_ascii=False)} %}}\n"
            for role, token in tokens.items()
            if isinstance(token, str) and token != given.get(role) and role.isidentifier()
        }
        for name, (as_llama_cpp, mended) in _OTHER_VARIABLES.items():
            prompts = {
                self._render([_QUESTION], self._takes_parts, {}, prefix)
                for prefix in ("", as_llama_cpp)
            }
            lines |= {name: mended} if len(prompts) > 1 else {}
        return {
            name: "".join(line for role, line in lines.items() if re.search(rf"\b{role}\b", text))
            + _BARE_TEST.sub(r"\1(\2)", text)
            for name, text in self.texts.items()
        }
