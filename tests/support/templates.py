"""Chat templates written for these tests, each with a habit that real ones have."""

_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WITH_CALLS = """\
{% set rest = messages[1:] if messages[0].role == "system" else messages %}
{% set ns = namespace(asked=0) %}
{% for m in rest %}{% if m.role == "user" %}{% set ns.asked = loop.index %}{% endif %}{% endfor %}
<|im_start|>system
{{ messages[0].content if messages[0].role == "system" else "You fire kilns." }}
{% if tools %}
Tools:
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
{% endif %}
<|im_end|>
{% for m in rest %}
<|im_start|>{{ m.role }}
{% if m.reasoning_content and loop.index > ns.asked %}
<think>{{ m.reasoning_content }}</think>
{% endif %}
{{ m.content }}{% for call in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""
JSON_CALLS = _WITH_CALLS.replace(
    "CALL",
    '<tool_call>{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}</tool_call>',
)
XML_CALLS = _WITH_CALLS.replace(
    "CALL",
    "<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments | items %}\n"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}\n</function>\n</tool_call>",
)
PLAIN = {
    "turns": _TURNS,
    "first token and trimming": "{{ bos_token }}" + _TURNS.replace("m.content", "m.content | trim"),
    "a date": '{{ strftime_now("%d %B %Y, or %b, or %m") }}\n' + _TURNS,
    "a fixed date": '{{ date_string if date_string is defined else "1 May 1900" }}' + _TURNS,
    "other tokens": "{{ pad_token }}{{ unk_token }}" + _TURNS,
    "tools that may be none": "{{ 'No tools' if tools is none else tools | tojson }}" + _TURNS,
    "Go's own marks": '{{ \'}} {{ .Prompt }} """ \\\\ \u200b\U0001f525\' }}' + _TURNS,
    "the system's text in the last question": (
        "{% for m in messages if m.role != 'system' %}[{{ m.role }}]"
        "{{ messages[0].content + ': ' if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}{% endfor %}[assistant]"
    ),
    "content in parts": _TURNS.replace(
        "{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"
    ),
    "tools": JSON_CALLS,
}
NUMBERED = _TURNS.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
