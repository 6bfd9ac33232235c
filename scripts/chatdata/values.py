"""Reads the values of a row: objects, lists, texts and truth values, however they are stored."""

import ast
import functools
import json
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

from chatdata.errors import BadRow, brief
from chatdata.rows import checked_size, parse_json

TRUTHS = {
    **dict.fromkeys(["true", "1", "1.0", "yes"], True),
    **dict.fromkeys(["false", "0", "0.0", "no"], False),
}
STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)|(?<=\})\s+(?=\{)""")


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def wrong_type(what: str, expected: str, found: Any) -> BadRow:
    return BadRow("wrong type", f"{what}: expected {expected}, found {brief(found)}")


def fields_of(value: Any, what: str, canonical: Callable[[str], str] = fold) -> dict[str, Any]:
    """An object's fields under their canonical names. Null means absent, as does the NaN that pandas writes."""
    if not isinstance(value, dict):
        raise wrong_type(what, "an object", value)
    fields = {}
    for key, item in value.items():
        if item is not None and not (isinstance(item, float) and math.isnan(item)):
            name = canonical(str(key))
            if name in fields:
                raise BadRow("key given twice", f"{what}: two keys mean {name!r}, among {brief(list(value))}")
            fields[name] = item
    return fields


def take(fields: dict[str, Any], *keys: str, default: Any = None) -> Any:
    """Removes and returns the first of these fields. Those that nothing takes are reported as not used."""
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return default


def with_commas(text: str) -> str:
    """pandas writes a list of objects as numpy prints it, with nothing but space between them."""
    return STRING_OR_GAP.sub(lambda match: match[1] or ",", text) if text.startswith("[{'") else text


def unpacked(value: Any, what: str) -> Any:
    """A list or object that may be stored in a string: as JSON, or as pandas writes one into a CSV cell."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return parse_json(value, what)
    except BadRow as problem:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                value = ast.literal_eval(with_commas(value.strip()))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise problem from None
    checked_size(value)
    return value


def list_of(value: Any, what: str) -> list[Any]:
    value = unpacked(value, what)
    if isinstance(value, dict):
        return [value]
    if value is not None and not isinstance(value, list):
        raise wrong_type(what, "a list", value)
    return value or []


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    raise wrong_type(what, "text", value)


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    except TypeError:  # a key that JSON cannot have
        raise wrong_type("a structured value", "JSON", value) from None


def truth_of(value: Any) -> bool | None:
    """None if the value spells neither."""
    return TRUTHS.get(str(value).strip().lower())
