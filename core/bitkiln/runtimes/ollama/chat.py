"""How Ollama is to hold a chat with a model: its template, its parser, and where it falls short."""

import re
from dataclasses import dataclass, replace

from bitkiln.runtimes.ollama import probes
from bitkiln.runtimes.ollama.chat_format import ChatFormat, Place, Setting
from bitkiln.runtimes.ollama.derive import Prober, Render
from bitkiln.runtimes.ollama.go_template import go_template
from bitkiln.runtimes.ollama.tool_styles import XML_ARGUMENTS

_THINK_END = re.compile(r"</[a-z:]*think>|\[/THINK\]")
_GEMMA4 = "<bos><|turn>user\n{}<turn|>\n<|turn>model\n"
_GEMMA4_NO_THOUGHT = "<|channel>thought\n<channel|>"
_ELSEWHERE = "llama.cpp and LM Studio run the source's own template"
_THINKS_UNASKED = (
    "Ollama lets this model think by default, and the source's template does not. For the source's "
    "prompt, run it with --think=false."
)


@dataclass(frozen=True, kw_only=True)
class OllamaChat:
    template: str = ""
    hub_template: str = ""
    """For a pull from the Hub, which can name no parser."""
    renderer: str = ""
    parser: str = ""
    problem: str = ""
    """Why Ollama would not write the source's prompt."""
    notes: tuple[str, ...] = ()
    off_by_default: bool = False
    """Whether the source's template leaves thinking off unless it is asked for."""


def ollama_chat(render: Render, jinja: str, architecture: str) -> OllamaChat:
    """`render` leaves out a first token that the runtime adds. `jinja` is the template's text."""
    prober = Prober(render)
    if not (plain := prober.derive(tools=False)):
        return OllamaChat(
            problem="This model's chat template cannot be put into Ollama's form, so Ollama 0.24 "
            f"would not give it the right prompt. {_ELSEWHERE}."
        )
    closing = _THINK_END.search(jinja)
    tags = (closing[0].replace("/", ""), closing[0]) if closing else ()
    # Ollama turns thinking on wherever it knows the tags.
    simple = _without_thinking(plain) if prober.off_by_default else plain
    own_tags = () if prober.off_by_default else tags
    template = go_template(simple, "", own_tags)
    chat = OllamaChat(
        template=template, hub_template=template, off_by_default=prober.off_by_default
    )
    if renderer := _gemma4_renderer(prober):
        notes = (_THINKS_UNASKED,) * prober.off_by_default
        return replace(chat, renderer=renderer, parser="gemma4", notes=notes)
    if architecture == "gemma4":
        problem = (
            f"Ollama gives every Gemma 4 the stock prompt, and this one differs. {_ELSEWHERE}."
        )
        return replace(chat, problem=problem)
    full = prober.derive(tools=True)
    if full and full.arguments is XML_ARGUMENTS:
        thinks = tags == ("<think>", "</think>") and prober.switches
        notes = (_THINKS_UNASKED,) * (thinks and prober.off_by_default)
        notes += ("In Ollama 0.24 this model's tools need the Modelfile, which a pull leaves out.",)
        template = go_template(full if thinks else _without_thinking(full), "", ())
        parser = "qwen3.5" if thinks else "qwen3-coder"
        return replace(chat, template=template, parser=parser, notes=notes)
    lacking = ["thinking"] * prober.off_by_default
    if full and (tag := _call_tag(full, architecture)) is not None:
        template = go_template(_without_thinking(full) if lacking else full, tag, own_tags)
        chat = replace(chat, template=template, hub_template=template)
    elif prober.prompt(ask := probes.chat_of("user"), probes.tools(1)) != prober.prompt(ask):
        lacking.insert(0, "tools")
    note = f"Ollama 0.24 has no {' or '.join(lacking)} for this model. {_ELSEWHERE}."
    return replace(chat, notes=(note,) * bool(lacking))


def _without_thinking(format: ChatFormat) -> ChatFormat:
    off = {
        place: {own: text for own, text in texts.items() if not own.think} or texts
        for place, texts in format.joints.items()
    }
    return replace(format, joints=off)


def _gemma4_renderer(prober: Prober) -> str:
    """Only Ollama's own renderer lists tools as Gemma 4 does."""
    chat = probes.chat_of("user")
    prompt = prober.prompt(chat, think=False) or ""
    stock = _GEMMA4.format(chat[0]["content"])
    known = {stock: "gemma4-small", stock + _GEMMA4_NO_THOUGHT: "gemma4-large"}
    return known.get(prompt, "") if prober.switches else ""


def _call_tag(format: ChatFormat, architecture: str) -> str | None:
    """What a call starts with, before its JSON. None if Ollama could not find the calls."""
    setting = Setting(system=False, tools=True, think=True)
    call, answer = (
        format.joints.get(Place("user", kind, False), {}).get(setting, "")
        for kind in ("name", "assistant")
    )
    # Ollama has a parser for gpt-oss, and picks it by the architecture.
    if architecture == "gpt-oss" and "<|start|>" in call:
        return ""
    tag = call.removeprefix(answer).partition("{")[0].strip()
    plain = tag.isprintable() and '"""' not in tag
    return tag if call.startswith(answer) and call != answer and plain else None
