"""Learning a chat template's table by rendering it on probe chats."""

import json
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import product

from bitkiln.runtimes.ollama import probes
from bitkiln.runtimes.ollama.chat_format import (
    DATE,
    EFFORT,
    END,
    MAY_HIDE,
    NAME,
    START,
    SYSTEM,
    TOOLS,
    USUAL_EFFORT,
    Chat,
    ChatFormat,
    Place,
    Setting,
    fields_of,
)
from bitkiln.runtimes.ollama.tool_styles import JSON_ARGUMENTS, LISTINGS, XML_ARGUMENTS

Render = Callable[..., str | None]
"""As `ChatTemplate.render`."""

_PADDED = '\tZQ{word}{place}"QZ\t'


class Prober:
    def __init__(self, render: Render) -> None:
        self._render, self._variables = render, dict[str, object](date=DATE)
        chat = probes.chat_of("user")
        usual = render(chat, **self._variables)
        marked = render(chat, reasoning_effort=EFFORT, **self._variables) or ""
        if EFFORT in marked and marked.replace(EFFORT, USUAL_EFFORT) == usual:
            self._variables["reasoning_effort"] = EFFORT
        on, off = (self.prompt(chat, think=think) for think in (True, False))
        self.switches = on != off
        """Whether the template has a switch for thinking."""
        self.off_by_default = self.switches and self.prompt(chat) == off

    def prompt(self, chat: Chat, tools: Chat = (), think: bool | None = None) -> str | None:
        return self._render(chat, tools=list(tools) or None, **_switch(think), **self._variables)

    def derive(self, *, tools: bool) -> ChatFormat | None:
        """None unless the table gives the source's prompt for the further chats too."""
        found = ChatFormat()
        if tools and not self._find_tool_styles(found):
            return None
        self._find_spellings(found)
        for setting in self._settings(tools):
            for words in (*probes.PLAIN, *probes.WITH_TOOLS * tools):
                self._learn(found, words, setting)
        return found if all(self._holds(found, own) for own in self._settings(tools)) else None

    def _settings(self, tools: bool) -> Iterator[Setting]:
        switch = (True, False) if self.switches else (True,)
        return map(Setting._make, product((False, True), {False, tools}, switch))

    def _find_tool_styles(self, found: ChatFormat) -> bool:
        chat, tools = probes.chat_of("user call result"), probes.tools(2)
        prompt = self.prompt(chat, tools) or ""
        for style in LISTINGS:
            first, second = (re.escape(style.spell(tool)) for tool in tools)
            if between := re.search(f"{first}(.*?){second}", prompt, re.DOTALL):
                found.listing, found.between_tools = style, between[1]
                break
        given = chat[1]["tool_calls"][0]["function"]["arguments"]
        styles = [own for own in (JSON_ARGUMENTS, XML_ARGUMENTS) if own.spell(given) in prompt]
        found.arguments = styles[0] if styles else found.arguments
        return bool(found.listing and styles)

    def _find_spellings(self, found: ChatFormat) -> None:
        for words in ("system user", "user answer user", "user both result", "user remark result"):
            chat = probes.chat_of(words, _PADDED)
            prompt = self.prompt(chat) or ""
            texts = {own.kind: own.value for own in fields_of(chat) if own.kind != "arguments"}
            for kind, text in ({"system": chat[0]["content"]} | texts).items():
                found.quotes_results |= kind == "result" and json.dumps(text) in prompt
                trimmed = text not in prompt and text.strip() in prompt
                if trimmed and (kind != "system" or words.startswith(kind)):
                    found.trimmed.add(kind)

    def _learn(self, found: ChatFormat, words: str, setting: Setting) -> None:
        """Add the text between a probe's fields to the table. Earlier probes take precedence."""
        chat = [*[{"role": "system", "content": SYSTEM}] * setting.system, *probes.chat_of(words)]
        tools = probes.tools(2 * setting.tools)
        if not (rest := self.prompt(chat, tools, setting.think if self.switches else None)):
            return
        rest = rest.replace(found.listed(tools), TOOLS) if tools else rest
        joints, hidden, before, name = {}, set(), START, ""
        for own in fields_of(chat):
            joint, shown, after = rest.partition(found.spelled(own))
            if not shown and own.kind in MAY_HIDE:
                hidden.add((own.kind, own.late))
                continue
            if not shown:
                return
            joints[Place(before, own.kind, own.late)] = joint.replace(name or NAME, NAME)
            before, name, rest = own.kind, own.value if own.kind == "name" else name, after
        joints[Place(before, END, True)] = rest
        # A probe's text that is left over was moved or repeated, which a table cannot do.
        if not any(re.search(r"ZQ(?!date)[a-z]+\d+QZ", joint) for joint in joints.values()):
            found.hidden |= hidden - {place[1:] for place in found.joints}
            for place, joint in joints.items():
                found.joints.setdefault(place, {}).setdefault(setting, joint)

    def _holds(self, found: ChatFormat, setting: Setting) -> bool:
        tools = probes.tools(3 * setting.tools)
        for words in probes.TOOL_CHECKS if tools else probes.PLAIN_CHECKS:
            chat = probes.chat_of("system " * setting.system + words, probes.CHECK_TEXT)
            think = setting.think if self.switches else None
            wanted = self._render(chat, tools=list(tools) or None, **_switch(think))
            # Some templates refuse every system message.
            if wanted is None and setting.system:
                continue
            written = found.prompt(chat, tools, setting.think)
            for directive, mark in DATE.items():
                written = written.replace(mark, datetime.now().strftime(directive))
            if written != wanted:
                return False
        return True


def _switch(think: bool | None) -> dict[str, bool]:
    return {} if think is None else {"enable_thinking": think, "thinking": think}
