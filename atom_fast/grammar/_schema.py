"""Reads a JSON Schema, and corrects it where llguidance would write JSON that breaks it.

A correction only ever narrows a subschema, so it stays right under allOf, anyOf and $ref.
"""

import decimal
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from atom_fast._base.errors import GrammarError
from atom_fast.grammar._schema_terms import Schema as Schema
from atom_fast.grammar._schema_terms import require, restate_keys, restate_string

DEFINITIONS = ("$defs", "definitions")
_HOLD_BY_NAME = ("properties", "patternProperties")
_HOLD = (
    *("allOf", "anyOf", "oneOf"),
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
)
CONSTRAINTS = frozenset(
    {*_HOLD, *_HOLD_BY_NAME, "$ref", "type", "const", "enum", "required", "pattern", "format"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
    # llguidance refuses the rest by name.
    | {"not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"}
    | {"propertyNames", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
)
_NOTE = re.compile(
    r"(\$|x-|content).*|title|description|default|examples|deprecated|(read|write)Only|definitions"
)

_MOST_FIELDS = 500  # That are searched for the cause of an error.

# Room for a new line and deep indentation, but not for a model to pad for ever.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"
_ESCAPES_BUT_U = 'nrbtf\\"'

# llguidance reads each number into a float64, and not always the nearest one. It is exact for
# an integer up to 2^53, and for a fraction of up to 15 digits and 22 places.
_EXACT_INTEGERS = 1 << 53
_DIGITS = decimal.Context(prec=15, Emin=-8, rounding=decimal.ROUND_CEILING, traps=[])
_LARGEST_BOUND = 9_223_372_036_854_000_000  # llguidance casts a bound to int64.

# llguidance gives each year a 29 February, and each minute a leap second.
_BY_FOUR = "0[48]|[2468][048]|[13579][26]"
_DATE = (
    "^(([1-9]...|.[1-9]..|..[1-9].|...[1-9])-(.[^2]-..|12-..|02-([01].|2[0-8]))"
    f"|(..({_BY_FOUR})|({_BY_FOUR})00)-02-29)"
)
_TIME = "..:..:[0-5]"
_FORMATS = {"date": _DATE, "time": f"^{_TIME}", "date-time": f"{_DATE}.{_TIME}"}

# Validators read a pattern as JavaScript or as Python does, and llguidance as Rust does.
# For each class: what all of them take to be in it, and what any of them does.
_CLASSES = {
    "d": ("0-9", r"\p{Nd}"),
    "w": ("0-9A-Za-z_", r"\p{L}\p{N}_"),
    "s": (r"[\s&&[^\x85]]", r"\s\x1C-\x1F\x{FEFF}"),
}
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\.", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


def is_model(given: Any) -> bool:
    """Whether it is a Pydantic model's class, without an import of pydantic."""
    return isinstance(given, type) and hasattr(given, "model_json_schema")


def kind_of(given: Any) -> str:
    if isinstance(given, type):
        return f"the class {given.__name__}"
    return "an instance of " * is_model(type(given)) + type(given).__name__


def schema_text(schema: Any) -> str:
    if not isinstance(schema, str | bool | Mapping):
        kinds = "a dict, a bool, JSON text or a Pydantic model class"
        raise TypeError(f"schema must be {kinds}, not {kind_of(schema)}")
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        parsed = dict(parsed) if isinstance(parsed, Mapping) else parsed
        return json.dumps(parsed, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise GrammarError(f"the schema is not JSON: {error}") from None


def corrected(text: str) -> Schema:
    """Its "x-guidance" has all our defaults. Long constants are left to `schema_lark`."""
    root = unwrapped(json.loads(text))
    options = root["x-guidance"]
    if options.get("whitespace_flexible") is not False:
        options.setdefault("whitespace_pattern", _WHITESPACE)
    if not options.get("lenient"):  # It has llguidance pass over these terms.
        _restate(root)
    for schema in list(subschemas(root, root, *DEFINITIONS)):
        _check_steps(schema, root)
        _correct_bound(schema, "minimum", "exclusiveMinimum", 1)
        _correct_bound(schema, "maximum", "exclusiveMaximum", -1)
        _correct_string(schema)
        _correct_key_patterns(schema)
        _check_property_count(schema)
        is_open = schema.get("additionalProperties") is not False
        if is_open and schema.keys() & {*_HOLD_BY_NAME, "minProperties"}:
            # A key spelled "\u0061" would pass for a further property, and replace "a".
            options.setdefault("json_allowed_escapes", _ESCAPES_BUT_U)
    return root


def subschemas(start: Any, root: Schema, *also: str) -> Iterator[Schema]:
    """`start` and all that it holds or refers to, once each. `also` names further tables."""
    waiting, seen = [start], set()
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, list):
            waiting += schema
        elif isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += [target_of(schema.get("$ref"), root), *map(schema.get, _HOLD)]
            for table in map(schema.get, (*_HOLD_BY_NAME, *also)):
                waiting += table.values() if isinstance(table, dict) else ()


def fields_of(root: Schema) -> list[tuple[str, Any]]:
    """Each property with a name for messages. One that holds others comes after them."""
    fields = [
        (f"the field {key!r:.60}" + f" of {each.get('title')!s:.60}" * ("title" in each), field)
        for each in subschemas(root, root)
        if isinstance(each.get("properties"), dict)
        for key, field in each["properties"].items()
    ]
    return sorted(fields[:_MOST_FIELDS], key=lambda x: sum(1 for _ in subschemas(x[1], root)))


def target_of(reference: Any, root: Schema) -> Any:
    """What a pointer such as "#/$defs/a" leads to. None for any other reference."""
    if not isinstance(reference, str) or not re.search("#(/|$)", reference):
        return None
    found: Any = root
    for step in unquote(reference.partition("#")[2]).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): each for index, each in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def is_exact(number: float) -> bool:
    """Whether llguidance reads the number as it is."""
    if isinstance(number, int):
        return abs(number) <= _EXACT_INTEGERS
    digits = decimal.Decimal(repr(number))
    return abs(number) < 1e14 and _DIGITS.plus(digits) == digits


def unwrapped(schema: Any) -> Schema:
    """Takes off OpenAI's wrappers, whose fields JSON Schema would ignore."""
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise GrammarError(f"the schema must be an object or true, not {json.dumps(schema):.60}")
    options = schema.setdefault("x-guidance", {})
    if not isinstance(options, dict):
        raise GrammarError(f"x-guidance must be an object, not {json.dumps(options):.60}")
    keys = schema.keys() - ({"type"} if schema.get("type") == "json_schema" else set())
    if keys & CONSTRAINTS:
        return schema
    if wrapped := sorted(keys & {"json_schema", "schema"}):
        inner = unwrapped(schema[wrapped[0]])
        inner["x-guidance"] = options | inner["x-guidance"]
        return inner
    if unknown := sorted(key for key in keys if not _NOTE.fullmatch(key)):
        raise GrammarError(
            f"the schema would allow any JSON, as it has no keyword, only {unknown!s:.120}: "
            'give the schema itself, such as {"type": "object", "properties": {...}}'
        )
    return schema


def _restate(root: Schema) -> None:
    schemas = list(subschemas(root, root, *DEFINITIONS))
    for schema in schemas:
        _restate_union(schema, root)
        keys = schema.get("propertyNames")
        if isinstance(keys, dict) and keys.keys() & CONSTRAINTS == {"$ref"}:
            keys = target_of(keys["$ref"], root)
        if isinstance(keys, dict):
            restate_keys(schema, {name: keys[name] for name in keys.keys() & CONSTRAINTS})
    for schema in schemas:  # Only now, as keys may refer to one of them.
        restate_string(schema)


def _restate_union(schema: Schema, root: Schema) -> None:
    """llguidance does not see that required tags keep apart models that refer to themselves."""
    note = schema.pop("discriminator", None)  # Even as a note, it would refuse them.
    if not isinstance(note, dict) or "oneOf" not in schema or "anyOf" in schema:
        return
    tag = note.get("propertyName")
    values: list[Any] = []
    for given in schema["oneOf"]:
        member = (target_of(given.get("$ref"), root) or given) if isinstance(given, dict) else {}
        field = member.get("properties", {}).get(tag) if isinstance(member, dict) else None
        if not isinstance(field, dict) or not field.keys() & {"const", "enum"}:
            return
        if member.get("type") != "object" or tag not in member.get("required", ()):
            return
        values += [field["const"]] if "const" in field else field["enum"]
    if all(isinstance(each, str) for each in values) and len(set(values)) == len(values):
        schema["anyOf"] = schema.pop("oneOf")


def _correct_bound(schema: Schema, inclusive: str, exclusive: str, sign: int) -> None:
    """Leaves one inclusive bound, which a float64 holds. `sign` turns a maximum into a minimum.

    llguidance writes some exclusive bounds, and 0.99999999999999999 is read back as 1.
    """
    if isinstance(schema.get(exclusive), bool):  # Draft 4.
        is_exclusive = schema.pop(exclusive)
        if is_exclusive and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    bounds = []
    for keyword in (inclusive, exclusive):
        if type(given := schema.get(keyword)) not in (int, float):
            continue
        value = sign * schema.pop(keyword)
        if value >= _LARGEST_BOUND:
            raise GrammarError(
                f"the schema's {keyword} of {given!s:.60} cannot be used: a number with a bound "
                "must fit in 64 bits. Make it a string with a pattern"
            )
        bound = decimal.Decimal(repr(max(value, -_LARGEST_BOUND)))
        if abs(value) > _EXACT_INTEGERS:  # A whole step, as the cast to float64 rounds again.
            bound = _DIGITS.next_plus(_DIGITS.plus(bound))
        elif keyword == exclusive or not is_exact(value):
            bound = _DIGITS.next_plus(bound) if keyword == exclusive else _DIGITS.plus(bound)
        bounds.append(int(bound) if bound == int(bound) else float(bound))
    if not bounds:
        return
    schema.setdefault(inclusive, sign * max(bounds))
    if max(bounds) < 0 and schema.get("type") != "integer":
        # Under a maximum of 0.999, llguidance leaves out 0.9 and 0.99.
        whole, _, places = f"{decimal.Decimal(repr(sign * max(bounds))):f}".partition(".")
        if shorter := [float(f"{whole}.{places[:end]}") for end in range(1, len(places))]:
            require(schema, {"anyOf": [{inclusive: schema.pop(inclusive)}, {"enum": shorter}]})


def _correct_string(schema: Schema) -> None:
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = _PATTERN_PART.sub(_portable, pattern)
    if schema.get("format") in _FORMATS:
        require(schema, {"pattern": _FORMATS[schema["format"]]})


def _correct_key_patterns(schema: Schema) -> None:
    given = schema.get("patternProperties", {})
    portable = {_PATTERN_PART.sub(_portable, pattern): each for pattern, each in given.items()}
    if portable.keys() != given.keys():
        # Some validator may match a further key to a pattern, as Python matches "é" to \w.
        schema.update(patternProperties=portable, additionalProperties=False)


def _portable(match: re.Match[str]) -> str:
    """A dot, an escape or a class, narrowed to the characters that every validator accepts."""
    part = match[0]
    if part == ".":
        return part if re.search(r"\(\?[a-z]*s", match.string) else r"[^\n\r\x{2028}\x{2029}]"
    if re.search(r"\[|&&|~~|[^\[^]--[^\]]", _ESCAPE.sub("x", part)[1:]):
        raise GrammarError(
            f"the schema's pattern has the class {part!r:.60}, which validators read in "
            "different ways: list its characters, with a backslash before each [, &, - and ~"
        )

    def narrowed(escape: re.Match[str]) -> str:
        letter = escape[1]
        if letter.lower() not in _CLASSES:
            return escape[0]
        members = _CLASSES[letter.lower()][letter.isupper() != part.startswith("[^")]
        return f"[{'^' * letter.isupper()}{members}]"

    return _ESCAPE.sub(narrowed, part)


def _check_property_count(schema: Schema) -> None:
    count, required = schema.get("minProperties"), schema.get("required", [])
    if not isinstance(count, int | float) or not isinstance(required, list):
        return
    if count > len(set(map(str, required))) + 1:
        raise GrammarError(
            f"the schema's minProperties of {count} cannot be enforced, as a key may be repeated: "
            'list all the properties but one in "required"'
        )


def _check_steps(schema: Schema, root: Schema) -> None:
    """llguidance scales each multipleOf to an integer, and lets its 32-bit arithmetic overflow."""
    keywords = schema.keys() & CONSTRAINTS
    can_meet = keywords & {"allOf", "patternProperties"} or (
        keywords & {"$ref", "anyOf", "oneOf"} and len(keywords) > 1
    )
    given = [
        each.get("multipleOf") for each in (subschemas(schema, root) if can_meet else [schema])
    ]
    steps = [decimal.Decimal(repr(step)) for step in given if type(step) in (int, float)]
    if not steps:
        return
    places = max(len(f"{step.normalize():f}".partition(".")[2]) for step in steps)
    scaled = [int(step.scaleb(places)) for step in steps]
    common = math.lcm(*scaled)
    if places > 8 or common > 10**8 or (len(steps) > 1 and common * max(scaled) >= 1 << 32):
        raise GrammarError(
            f"the schema's multipleOf of {' and '.join(map(str, steps)):.60} cannot be enforced, "
            "as it takes too many digits: count in a larger unit"
        )
