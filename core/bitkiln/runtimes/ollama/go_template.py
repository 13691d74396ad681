"""A chat format as a Go template. The source's texts become string literals, and so stay text."""

import re
from collections.abc import Mapping, Sequence

from bitkiln.runtimes.ollama.chat_format import (
    DATE,
    EFFORT,
    END,
    NAME,
    START,
    SYSTEM,
    TOOLS,
    UNKNOWN_JOINT,
    USUAL_EFFORT,
    ChatFormat,
    Place,
    Setting,
)

# Go's templates cannot trim, so this drops one outer space at a time.
_TRIM = """\
{{- define "trim" }}{{ if . }}{{ $last := len (slice . 1) }}
{{- if le (index . 0) 32 }}{{ template "trim" (slice . 1) }}
{{- else if le (index . $last) 32 }}{{ template "trim" (slice . 0 $last) }}
{{- else }}{{ . }}{{ end }}{{ end }}{{ end }}"""
_VARIABLES = """\
{{- $system := "" }}{{ $before := "start" }}{{ $name := "" }}{{ $asked := 0 }}
{{- range $i, $m := .Messages }}
{{- if eq $m.Role "user" }}{{ $asked = $i }}{{ end }}
{{- if and (eq $i 0) (eq $m.Role "system") }}{{ $system = $m.Content }}{{ end }}
{{- end }}"""
_CONDITIONS = ("$system", "$.Tools", "(or $.Think (not $.IsThinkSet))")
"""For each part of a `Setting`."""
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}
_MONTHS = "January February March April May June July August September October November December"


def go_template(format: ChatFormat, call_tag: str, think_tags: Sequence[str]) -> str:
    """Ollama finds the tags that it parses in the template's text, and they must be plain text."""
    writer = _Writer(format)
    lines = [*[_TRIM] * bool(format.trimmed), _VARIABLES]
    if call_tag:
        lines.append(
            f"{{{{- if false }}}}{{{{ if .ToolCalls }}}}{call_tag}{{{{ end }}}}{{{{ end }}}}"
        )
    if think_tags:
        thought = "{{ .Thinking }}".join(think_tags)
        lines.append(
            f"{{{{- if false }}}}{{{{ range .Messages }}}}{thought}{{{{ end }}}}{{{{ end }}}}"
        )
    return "\n".join([*lines, *writer.messages(), *writer.ending()])


class _Writer:
    def __init__(self, format: ChatFormat) -> None:
        self._format = format
        self._kinds = {place.kind for place in format.joints}

    def messages(self) -> list[str]:
        lines = [
            "{{- range $i, $m := .Messages }}{{ $late := ge $i $asked }}",
            *self._opening(),
            '{{- if eq $m.Role "system" }}{{ if $i }}',
            *self._field("system", "$m.Content"),
            '{{- end }}{{ else if eq $m.Role "assistant" }}',
        ]
        if "thought" in self._kinds:
            lines += ["{{- if $m.Thinking }}", *self._field("thought", "$m.Thinking"), "{{- end }}"]
        answer = self._field("assistant", "$m.Content")
        if not self._format.listing:
            lines += answer
        else:
            lines += [
                "{{- if $m.ToolCalls }}{{ if $m.Content }}",
                *self._field("remark", "$m.Content"),
                "{{- end }}{{ range $call := $m.ToolCalls }}",
                *self._field("name", "$call.Function.Name"),
                "{{- $name = $call.Function.Name }}",
                *self._field("arguments", ""),
                *("{{- end }}{{ else }}", *answer, "{{- end }}"),
                '{{- else if eq $m.Role "tool" }}{{ $name = or $m.ToolName $name }}',
                *self._field("result", "$m.Content"),
            ]
        return [*lines, "{{- else }}", *self._field("user", "$m.Content"), "{{- end }}{{ end }}"]

    def _opening(self) -> list[str]:
        """A chat that Ollama has cut to its context may start with any message.

        One that the source would refuse there gets an empty user's turn before it.
        """
        first = 'eq $before "start") (or $i (ne $m.Role "system")'
        lines = [f"{{{{- if and ({first}) }}}}"]
        if greets := Place(START, "assistant", False) in self._format.joints:
            plain = '(eq $m.Role "assistant") (not $m.ToolCalls) (not $late)'
            opening = self._joint(START, "assistant", [False])
            lines.append(
                f'{{{{- if and {plain} }}}}{opening}{{{{ $before = "opened" }}}}{{{{ else }}}}'
            )
        return [
            *lines,
            '{{- $before = "user" }}{{ if eq $m.Role "user" }}{{ $before = "opened" }}{{ end }}',
            '{{- "" }}' + self._joint(START, "user", [True, False]),
            "{{- end }}" + "{{ end }}" * greets,
        ]

    def ending(self) -> list[str]:
        """After an answer nothing follows, so that the model continues it."""
        asking = self._format.joints[Place("user", END, True)]
        ends = {p.before: joint for p, joint in self._format.joints.items() if p.kind == END}
        cases = {"assistant": ""} | {kind: self._by_setting(own) for kind, own in ends.items()}
        return _switch(cases, self._by_setting(asking))

    def _field(self, kind: str, value: str) -> list[str]:
        shown = [late for late in (True, False) if (kind, late) not in self._format.hidden]
        if not shown:
            return []
        befores = dict.fromkeys(p.before for p in self._format.joints if p.kind == kind)
        cases = {own: self._joint(own, kind, shown) for own in befores if own != START}
        cases |= {"opened": ""} if kind in ("user", "assistant") else {}
        lines = _switch(cases, _literal(UNKNOWN_JOINT))
        lines.append(f'{{{{- $before = "{kind}" }}}}{self._value(kind, value)}')
        if shown[1:]:
            return lines
        return [f"{{{{- if {'$late' if shown[0] else 'not $late'} }}}}", *lines, "{{- end }}"]

    def _joint(self, before: str, kind: str, shown: Sequence[bool]) -> str:
        found = (self._format.joints.get(Place(before, kind, late)) for late in shown)
        texts = [self._by_setting(own) for own in found if own]
        text = _either("$late", texts[0], texts[-1]) if texts else _literal(UNKNOWN_JOINT)
        if before == START and not self._format.shows_system:
            return text + '{{ with $system }}{{ print . "\\n\\n" }}{{ end }}'
        return text

    def _by_setting(self, texts: Mapping[Setting, str], depth: int = 0) -> str:
        """The text that the settings share, around a choice among the rest."""
        if depth == len(_CONDITIONS):
            return self._text(*texts.values())
        sides = [{s: t for s, t in texts.items() if s[depth] is on} for on in (True, False)]
        written = [self._by_setting(side, depth + 1) for side in sides if side]
        return _either(_CONDITIONS[depth], written[0], written[-1])

    def _value(self, kind: str, value: str) -> str:
        if kind == "arguments":
            return self._format.arguments.go
        if kind == "result" and self._format.quotes_results:
            return f"{{{{ json {value} }}}}"
        trim = 'template "trim" ' * (kind in self._format.trimmed)
        return f"{{{{ {trim}{value} }}}}"

    def _text(self, text: str) -> str:
        marks = {
            SYSTEM: self._value("system", "$system"),
            NAME: "{{ $name }}",
            EFFORT: f'{{{{ or $.ThinkLevel "{USUAL_EFFORT}" }}}}',
            DATE["%Y"]: "{{ slice currentDate 0 4 }}",
            DATE["%m"]: "{{ slice currentDate 5 7 }}",
            DATE["%d"]: "{{ slice currentDate 8 10 }}",
            DATE["%b"]: _month([name[:3] for name in _MONTHS.split()]),
            DATE["%B"]: _month(_MONTHS.split()),
        }
        if listing := self._format.listing:
            between = _either("$n", _literal(self._format.between_tools), "")
            marks[TOOLS] = f"{{{{ range $n, $tool := $.Tools }}}}{between}{listing.go}{{{{ end }}}}"
        pieces = re.split(f"({'|'.join(marks)})", text)
        return "".join(marks.get(piece) or _literal(piece) for piece in pieces)


def _switch(cases: Mapping[str, str], default: str) -> list[str]:
    """A line for each text, by the kind of the field before."""
    alike: dict[str, list[str]] = {}
    for before, text in cases.items():
        if text != default:
            alike.setdefault(text, []).append(f'"{before}"')
    lines = [
        f"{{{{- {'else ' * bool(number)}if eq $before {' '.join(kinds)} }}}}{text}"
        for number, (text, kinds) in enumerate(alike.items())
    ]
    return [*lines, f"{{{{- else }}}}{default}{{{{ end }}}}"] if lines else ['{{- "" }}' + default]


def _either(condition: str, yes: str, no: str) -> str:
    otherwise = f"{{{{ else }}}}{no}" * bool(no)
    return yes if yes == no else f"{{{{ if {condition} }}}}{yes}{otherwise}{{{{ end }}}}"


def _month(names: Sequence[str]) -> str:
    cases = (f'if eq . "{number:02}" }}}}{name}' for number, name in enumerate(names, 1))
    return "{{ with slice currentDate 5 7 }}{{ " + "{{ else ".join(cases) + "{{ end }}{{ end }}"


def _literal(text: str) -> str:
    """A Modelfile drops unprintable characters, and Go's idea of them may be an older Unicode's."""
    spelled = (
        _ESCAPES.get(own) or (own if " " <= own <= "~" else f"\\U{ord(own):08x}") for own in text
    )
    return f'{{{{ "{"".join(spelled)}" }}}}' * bool(text)
