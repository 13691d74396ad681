"""The ways in which chat templates list tools and spell a call's arguments.

Each style has a Python spelling, by which it is recognised, and a Go spelling for Ollama.
Go's JSON has no spaces and its own order of keys, which models read just as well.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Style:
    spell: Callable[[Mapping[str, Any]], str]
    go: str
    """Reads the variable `$tool` or `$call`."""


def _typescript(tool: Mapping[str, Any]) -> str:
    function = tool["function"]
    fields = "".join(
        f"// {field['description']}\n{name}: {field['type']},\n"
        for name, field in function["parameters"]["properties"].items()
    )
    return f"// {function['description']}\ntype {function['name']} = (_: {{\n{fields}}}) => any;"


_TYPESCRIPT = (
    r'{{ print "// " $tool.Function.Description "\ntype " $tool.Function.Name " = (" }}'
    r'{{ with $tool.Function.Parameters.Properties }}{{ "_: {\n" }}{{ range $name, $field := . }}'
    r'{{ with $field.Description }}{{ print "// " . "\n" }}{{ end }}{{ $name }}{{ $mark := "?" }}'
    r"{{ range $tool.Function.Parameters.Required }}"
    r'{{ if eq . $name }}{{ $mark = "" }}{{ end }}{{ end }}{{ $mark }}{{ ": " }}'
    r'{{ range $n, $choice := $field.Enum }}{{ if $n }}{{ " | " }}{{ end }}{{ json $choice }}'
    r"{{ else }}{{ if $field.Properties }}{{ json $field }}"
    r"{{ else }}{{ toTypeScriptType $field }}{{ end }}{{ end }}"
    r'{{ ",\n" }}{{ end }}{{ "}" }}{{ end }}{{ ") => any;" }}'
)


def _xml(tool: Mapping[str, Any]) -> str:
    function, schema = tool["function"], tool["function"]["parameters"]
    fields = "".join(
        f"\n<parameter>\n<name>{name}</name>\n<type>{field['type']}</type>"
        f"\n<description>{field['description']}</description>\n</parameter>"
        for name, field in schema["properties"].items()
    )
    return (
        f"<function>\n<name>{function['name']}</name>"
        f"\n<description>{function['description']}</description>\n<parameters>{fields}"
        f"\n<required>{json.dumps(schema['required'])}</required>\n</parameters>\n</function>"
    )


def _element(name: str, value: str, spelled: str = ".") -> str:
    return rf'{{{{ with {value} }}}}{{{{ print "\n<{name}>" {spelled} "</{name}>" }}}}{{{{ end }}}}'


_XML = (
    '{{ "<function>" }}'
    + _element("name", "$tool.Function.Name")
    + _element("description", "$tool.Function.Description")
    + r'{{ "\n<parameters>" }}{{ range $name, $field := $tool.Function.Parameters.Properties }}'
    + r'{{ "\n<parameter>" }}'
    + _element("name", "$name")
    + _element("type", "$field.Type")
    + _element("description", "$field.Description")
    + "".join(
        _element(n.lower(), f"$field.{n}", "(json .)") for n in ("Enum", "Items", "Properties")
    )
    + r'{{ "\n</parameter>" }}{{ end }}'
    + _element("required", "$tool.Function.Parameters.Required", "(json .)")
    + r'{{ "\n</parameters>\n</function>" }}'
)

LISTINGS = (
    Style(json.dumps, "{{ json $tool }}"),
    Style(lambda tool: json.dumps(tool, indent=4), "{{ json $tool }}"),
    Style(lambda tool: json.dumps(tool["function"]), "{{ json $tool.Function }}"),
    Style(_typescript, _TYPESCRIPT),
    Style(_xml, _XML),
)

JSON_ARGUMENTS = Style(json.dumps, "{{ $call.Function.Arguments }}")
XML_ARGUMENTS = Style(
    lambda given: "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in given.items()),
    r'{{ range $key, $value := $call.Function.Arguments }}{{ print "<parameter=" $key ">\n" }}'
    r'{{ if eq (printf "%T" $value) "string" }}{{ $value }}{{ else }}{{ json $value }}{{ end }}'
    r'{{ "\n</parameter>\n" }}{{ end }}',
)
"""Qwen's newer calls, which only a built-in parser of Ollama reads."""
