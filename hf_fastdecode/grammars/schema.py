"""Reads a JSON schema, and refuses every keyword that llguidance would pass over in silence."""

import difflib
import itertools
import json
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

MOST_CHARACTERS, MOST_VALUES, DEEPEST = 250_000, 50_000, 64
# Past these, llguidance takes minutes or gigabytes, or overflows the stack as it follows a chain of references.
MOST_REPEATS, MOST_FIELDS, MOST_LINKS = 5000, 1000, 1000
OPTIONS = "x-guidance"

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
RULES = {"type", "enum", "const", "required", "pattern", "format", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"}
RULES |= {end + size for end in ("min", "max") for size in ("imum", "Length", "Items", "Properties")}
_ANNOTATIONS = {"title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"}
_ANNOTATIONS |= {"contentEncoding", "contentMediaType", "$comment", "$schema"}
_KNOWN = _HOLD_SCHEMAS | _NAME_SCHEMAS | RULES | _ANNOTATIONS | {"$ref", "$id", "id", "$anchor", "discriminator"}
_SPACING = {"item_separator", "key_separator", "whitespace_flexible", "whitespace_pattern"}
# As `json.dumps` writes. Free whitespace would let a model go on with it for ever.
_USUAL_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXACT_INTEGERS = 2**53  # llguidance keeps numbers as doubles
_INWARDS = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}

# llguidance's own allow the year 0, 29 February in any year, and a second 60 in any minute.
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE, _MINUTE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)", "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}


def _values(whole: Any) -> Iterator[Any]:
    """Every nested key and value. The limits on depth and count also stop it in a dict that contains itself."""
    stack = [(whole, 1)]
    for _ in range(MOST_VALUES):
        value, depth = stack.pop()
        if depth > DEEPEST:
            raise ValueError(f"it is nested more than {DEEPEST} levels deep")
        yield value
        if isinstance(value, Mapping):
            stack += [(each, depth + 1) for each in (*value, *value.values())]
        elif isinstance(value, list | tuple):
            stack += [(each, depth + 1) for each in value]
        if not stack:
            return
    raise ValueError(f"it holds more than {MOST_VALUES:,} keys and values")


def subschemas(schema: Any, path: str = "#") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with its JSON pointer, the outermost first."""
    if not isinstance(schema, dict):
        if not isinstance(schema, bool):
            raise ValueError(f"{path} must be a schema, but is {reprlib.repr(schema)}")
        return
    yield path, schema
    for keyword, value in schema.items():
        if keyword in _NAME_SCHEMAS and not isinstance(value, dict):
            raise ValueError(f"{path}/{keyword} must map names to schemas, but is {reprlib.repr(value)}")
        if keyword in _NAME_SCHEMAS or (keyword in _HOLD_SCHEMAS and isinstance(value, list)):
            for name, each in value.items() if isinstance(value, dict) else enumerate(value):
                yield from subschemas(each, f"{path}/{keyword}/{str(name).replace('~', '~0').replace('/', '~1')}")
        elif keyword in _HOLD_SCHEMAS:
            yield from subschemas(value, f"{path}/{keyword}")


def _check_keyword(keyword: str, value: Any, path: str) -> None:
    if keyword == OPTIONS and (path != "#" or not isinstance(value, dict) or value.keys() - _SPACING):
        raise ValueError(f"`{OPTIONS}` at {path} may only stand at the top, and set {', '.join(sorted(_SPACING))}")
    if keyword not in _KNOWN and not keyword.startswith("x-"):
        hint = "".join(f". Is it a slip for `{each}`?" for each in difflib.get_close_matches(keyword, _KNOWN, 1, 0.85))
        hint = ". If this wraps a schema, pass the one inside" if (keyword, path) == ("name", "#") else hint
        raise ValueError(f"the keyword `{keyword}` at {path} is not supported{hint}")
    if keyword == "$ref" and not (isinstance(value, str) and value.startswith("#")):
        raise ValueError(f"`$ref` at {path} is {value!r}. Nothing is downloaded, so put that schema under `$defs`")
    if keyword == "required" and not isinstance(value, list):
        raise ValueError(f"`required` at {path} must be a list of names, beside `properties`")
    if keyword in ("properties", "required") and len(value) > MOST_FIELDS:
        raise ValueError(f"`{keyword}` at {path} has more than {MOST_FIELDS:,} names")
    if keyword in ("pattern", "patternProperties"):
        check_repeats(str(list(value) if isinstance(value, dict) else value))
    numbers = _values(value) if keyword in ("const", "enum") else ()
    if any(isinstance(each, int) and abs(each) > _EXACT_INTEGERS for each in numbers):
        raise ValueError(f"`{keyword}` at {path} holds an integer past 2**53, which would be rounded")


def _check_together(schema: dict[str, Any], path: str) -> None:
    if isinstance(schema.get("items"), list) and "prefixItems" in schema:
        raise ValueError(f"`prefixItems` at {path} stands beside a list of `items`, which is its older name")
    if "additionalItems" in schema and not isinstance(schema.get("items"), list):
        raise ValueError(f"`additionalItems` at {path} needs a list of `items`. Beside `prefixItems`, write `items`")
    if isinstance(least := schema.get("minProperties"), int) and least > max(1, len(schema.get("required", ()))):
        raise ValueError(f"`minProperties` at {path} could be met by repeating a key. Name the keys in `required`")


def _check_keywords(parts: dict[str, dict[str, Any]]) -> None:
    links = set[str]()
    for path, each in parts.items():
        for keyword, value in each.items():
            _check_keyword(keyword, value, path)
        _check_together(each, path)
        if (target := unquote(each.get("$ref", ""))).startswith("#/") and target not in parts:
            raise ValueError(f"`$ref` at {path} is {target!r}, where there is no schema")
        links.update(itertools.accumulate(path.split("/"), "{}/{}".format) if target else ())
    if len(links & parts.keys()) > MOST_LINKS:
        raise ValueError(f"more than {MOST_LINKS:,} of its subschemas are or hold a `$ref`")


def _are_numbered(choices: list[dict[str, Any]], tag: str) -> bool:
    """Whether they are objects, each of which has integers of its own for that property."""
    fields = [each.get("properties", {}).get(tag) if each.get("type") == "object" else None for each in choices]
    own = [each.get("enum", [each.get("const")]) if isinstance(each, dict) else [None] for each in fields]
    numbers = [number for each in own for number in (each if isinstance(each, list) else [None])]
    return all(type(each) is int for each in numbers) and len(set(numbers)) == len(numbers)


def _tighten(schema: dict[str, Any], parts: dict[str, dict[str, Any]]) -> None:
    """Where llguidance would let through what a validator or Pydantic refuses."""
    for keyword in _ANNOTATIONS:  # An older `$schema` would switch some keywords off.
        schema.pop(keyword, None)
    for keyword, inwards in _INWARDS.items():
        if isinstance(bound := schema.get(keyword), int) and _EXACT_INTEGERS < abs(bound) < 1e308:
            schema[keyword] = math.nextafter(bound, inwards)
    if isinstance(name := schema.get("format"), str) and name in _FORMATS:
        own = {"pattern": _FORMATS[schema.pop("format")]}
        schema |= {"allOf": [*schema.get("allOf", ()), own]} if "pattern" in schema else own
    if isinstance(union := schema.get("discriminator"), dict) and (tag := union.get("propertyName")):
        choices = [each for each in schema.get("oneOf", ()) if isinstance(each, dict)]
        targets = [parts.get(unquote(each.get("$ref", "")), each) for each in choices]
        for target in targets:
            target["required"] = list(dict.fromkeys([*target.get("required", ()), tag]))
        # llguidance cannot tell that different numbers rule each other out.
        if choices and len(choices) == len(schema["oneOf"]) and "anyOf" not in schema and _are_numbered(targets, tag):
            schema["anyOf"] = schema.pop("oneOf")


def check_repeats(pattern: str) -> None:
    if sum(map(pattern.count, "?*{")) > MOST_REPEATS:
        raise ValueError(f"it has more than {MOST_REPEATS:,} of the operators `?`, `*` and `{{}}`")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"`{name}` stands twice in one object")
        found[name] = value
    return found


def check_size(characters: int) -> None:
    if characters > MOST_CHARACTERS:
        raise ValueError(f"it is longer than {MOST_CHARACTERS:,} characters")


def _parse(text: str) -> Any:
    check_size(len(text))
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(f"it is nested more than {DEEPEST} levels deep") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON text: {error}") from None


def schema_text(given: Any) -> str:
    """From a dict, JSON text or a Pydantic class. The last gets no keys beside its fields, unless it asks for them."""
    is_class = isinstance(given, type) and hasattr(given, "model_json_schema")
    if not (is_class or isinstance(given, Mapping | str)):
        raise TypeError(f"it must be a dict, JSON text or a Pydantic class, but is {reprlib.repr(given)}")
    schema = given.model_json_schema() if is_class else _parse(given) if isinstance(given, str) else given
    check_size(sum(len(each) for each in _values(schema) if isinstance(each, str)))
    schema = _parse(json.dumps({} if schema is True else schema, ensure_ascii=False))
    if not (parts := dict(subschemas(schema))):
        raise ValueError("nothing matches it")
    for each in parts.values():
        if each.get("uniqueItems") is False:
            del each["uniqueItems"]
        if is_class and "properties" in each:
            each.setdefault("additionalProperties", False)
    _check_keywords(parts)
    for each in parts.values():
        _tighten(each, parts)
    options: dict[str, Any] = schema.get(OPTIONS, _USUAL_SPACING)
    if "\\u00" not in json.dumps(schema, ensure_ascii=False):  # With that escape, one key could be written twice.
        options = options | {"json_allowed_escapes": 'nrbtf\\"'}
    return json.dumps(schema | {OPTIONS: options}, allow_nan=False)
