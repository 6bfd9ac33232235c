"""Brings tools and tool calls, from any provider, into the shape in which servers hand them to a template."""

import re
from typing import Any

from chatdata.errors import BadRow, brief
from chatdata.values import fields_of, fold, list_of, take, unpacked, wrong_type

Call = dict[str, Any]

SCHEMA_KEYS = ("parameters", "input_schema", "inputschema", "parametersjsonschema", "parameters_json_schema")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "tooluseid", "id")
PYTHON_TYPES = {
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"},
    **dict.fromkeys(["list", "tuple", "set"], "array"),
}


def function_of(value: Any, what: str) -> dict[str, Any]:
    """The function in a tool or a call, which may or may not be wrapped."""
    function = unpacked(take(fields_of(value, what), "function", "toolspec", default=value), what)
    name = fields_of(function, what).get("name")
    if not isinstance(name, str) or not name.strip():
        raise BadRow("function without a name", f"{what}: expected a `name`, found {brief(value)}")
    return dict(function)


def with_lower_case_types(schema: Any) -> Any:
    """Gemini writes OBJECT and STRING."""
    if isinstance(schema, list):
        return list(map(with_lower_case_types, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else with_lower_case_types(value)
        for key, value in schema.items()
    }


def as_json_schema(parameters: Any) -> Any:
    """xLAM lists the parameters alone, with Python's types: `{"days": {"type": "int, optional"}}`."""
    if not isinstance(parameters, dict) or not all(isinstance(one, dict) for one in parameters.values()):
        return parameters
    properties, required = {}, []
    for name, one in parameters.items():
        if not isinstance(spelled := one.get("type"), str):
            return parameters
        kind = re.split(r"\W", spelled.lower())[0]
        properties[name] = {**one, "type": PYTHON_TYPES.get(kind, spelled)}
        if "optional" not in spelled.lower() and "default" not in one:
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def parse_tool(value: Any) -> dict[str, Any]:
    function = {}
    for key, item in function_of(value, "a tool").items():
        if fold(str(key)) in SCHEMA_KEYS:
            in_envelope = isinstance(item, dict) and list(item) == ["json"]  # Bedrock's
            function["parameters"] = unpacked(item["json"], "a tool") if in_envelope else item
        elif key not in ("type", "cache_control"):
            function[key] = item
    return {"type": "function", "function": function}


def parse_tools(value: Any) -> list[Any]:
    tools = []
    for item in list_of(value, "tools"):
        item = unpacked(item, "a tool")
        fields = fields_of(item, "a tool")
        if (declared := take(fields, "functiondeclarations", "function_declarations")) is not None:
            tools += [parse_tool(with_lower_case_types(one)) for one in list_of(declared, "tools")]
        elif "tools" in fields:  # Bedrock's toolConfig
            tools += parse_tools(fields["tools"])
        elif "cachepoint" not in fields:
            tools.append(parse_tool(item))
    return tools


def make_call(name: str, arguments: dict[str, Any]) -> Call:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def parse_calls(value: Any, what: str) -> list[Call]:
    calls = []
    for item in list_of(value, what):
        item = unpacked(item, what)
        function = fields_of(function_of(item, what), what)
        if not function.keys() & ARGUMENT_KEYS and function.keys() - {"name", "type", "index", *ID_KEYS}:
            raise wrong_type(what, "a `name` and `arguments`", item)
        arguments = unpacked(take(function, *ARGUMENT_KEYS), f"{what}: arguments")
        if arguments is not None and not isinstance(arguments, dict):
            raise wrong_type(f"{what}: arguments", "an object", arguments)
        call = make_call(function["name"], arguments or {})
        if (identifier := take(fields_of(item, what), *ID_KEYS)) is not None:
            call["id"] = identifier
        calls.append(call)
    return calls
