"""A JSON Schema as a grammar in llguidance's Lark.

llguidance rounds a constant with many digits. So the objects and arrays around such a constant are
written out here, down to its digits, and every other subschema is still left to llguidance.
"""

import json
import re
from typing import Any, NoReturn

from atom_fast._base.errors import GrammarError
from atom_fast.grammar._schema import (
    CONSTRAINTS,
    DEFINITIONS,
    Schema,
    is_exact,
    subschemas,
    target_of,
)


def schema_lark(root: Schema) -> str:
    references = [each["$ref"] for each in subschemas(root, root) if "$ref" in each]
    are_plain = all(re.fullmatch(r"#/(\$defs|definitions)/.+", each) for each in references)
    # Another kind of reference may lead to any of the definitions.
    if not (long := _long_constants(root, root, *(() if are_plain else DEFINITIONS))):
        return f"start: %json {json.dumps(root)}"
    if not are_plain:
        _refuse(long[0], 'with a $ref that does not start with "#/$defs/"')
    writer = _Writer(root)
    start = writer.rule_for(root)
    return "\n".join([f"start: {start}", *writer.rules])


class _Writer:
    def __init__(self, root: Schema) -> None:
        self.rules: list[str] = []
        self._root = root
        self._names: dict[int, str] = {}
        options = root["x-guidance"]
        blank = options.get("whitespace_pattern")
        if blank is None and options.get("whitespace_flexible", True):
            blank = r"[\x20\x0A\x0D\x09]+"
        self._gap = "" if blank is None else f"{_regex(blank)}?"
        self._comma = f"{self._gap} {_regex(options.get('item_separator', ','))} {self._gap}"
        self._colon = f"{self._gap} {_regex(options.get('key_separator', ':'))} {self._gap}"

    def rule_for(self, schema: Any) -> str:
        if not (long := _long_constants(schema, self._root)):
            return self._delegated(schema)
        if id(schema) not in self._names:  # Named first, as it may refer to itself.
            name = self._names[id(schema)] = f"schema_{len(self._names)}"
            body = self._body(schema, long[0])
            self.rules.append(f"{name}: {body}")
        return self._names[id(schema)]

    def _rule(self, body: str) -> str:
        name = f"part_{len(self.rules)}"
        self.rules.append(f"{name}: {body}")
        return name

    def _delegated(self, schema: Any) -> str:
        shared = {key: self._root[key] for key in (*DEFINITIONS, "$schema") if key in self._root}
        whole = {**shared, "x-guidance": self._root["x-guidance"], "allOf": [schema]}
        return self._rule(f"%json {json.dumps(whole)}")

    def _body(self, schema: Schema, number: float) -> str:
        keywords = schema.keys() & CONSTRAINTS
        rest, types = keywords - {"type"}, schema.get("type")
        types = {types} if isinstance(types, str) else set(types or ())
        if keywords == {"$ref"}:
            return self.rule_for(target_of(schema["$ref"], self._root))
        if keywords == {"anyOf"} or (keywords == {"allOf"} and len(schema["allOf"]) == 1):
            return " | ".join(map(self.rule_for, schema[keywords.pop()]))
        if rest - {"format"} in ({"const"}, {"enum"}):
            return self._choice(schema, types, number)
        or_null = ' | "null"' * ("null" in types)
        if types <= {"array", "null"} and rest <= {"items", "minItems", "maxItems"}:
            if isinstance(schema["items"], dict) and types != {"null"}:
                return self._array(schema) + or_null
        elif types <= {"object", "null"} and rest <= {
            "properties",
            "required",
            "additionalProperties",
        }:
            named = schema.get("properties", {})
            if named and named.keys() >= set(schema.get("required", ())) and types != {"null"}:
                return self._object(named, schema.get("required", ())) + or_null
        _refuse(number, f"under a schema with {sorted(keywords)}")

    def _choice(self, schema: Schema, types: set[str], number: float) -> str:
        options = [
            self._literal(value)
            for value in _constants(schema)
            if _long_in(value) and (not types or types & _types_of(value))
        ]
        if not options:
            _refuse(number, f"where the type is {sorted(types)}")
        if small := [value for value in _constants(schema) if not _long_in(value)]:
            options.append(self._delegated({**schema, "enum": small}))
        return " | ".join(options)

    def _literal(self, value: Any) -> str:
        if isinstance(value, list):
            return self._between("[]", f" {self._comma} ".join(map(self._literal, value)))
        if isinstance(value, dict):
            pairs = (self._pair(key, self._literal(each)) for key, each in value.items())
            return self._between("{}", f" {self._comma} ".join(pairs))
        return json.dumps(json.dumps(value, ensure_ascii=False))

    def _array(self, schema: Schema) -> str:
        item = self.rule_for(schema["items"])
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        options = [self._between("[]", "")] * (fewest == 0)
        if most != 0:
            count = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
            more = "" if count == "{0,0}" else f"({self._comma} {item}){count}"
            options.append(self._between("[]", f"{item} {more}"))
        return " | ".join(options)

    def _object(self, properties: Schema, required: list[str]) -> str:
        """The properties in their order, as llguidance writes them, and no further ones."""
        options, following = [self._between("{}", "")], ""
        for key, schema in reversed(properties.items()):
            pair = self._pair(key, self.rule_for(schema))
            options = [] if key in required else options
            options.append(self._between("{}", f"{pair} {following}"))
            following = self._rule(
                f"({self._comma} {pair}){'?' * (key not in required)} {following}"
            )
        return " | ".join(options)

    def _pair(self, key: str, value: str) -> str:
        return f"{self._literal(key)} {self._colon} {value}"

    def _between(self, brackets: str, inside: str) -> str:
        return f'"{brackets[0]}" {self._gap} {inside} {inside and self._gap} "{brackets[1]}"'


def _regex(pattern: str) -> str:
    escaped = re.sub(r"\\.|[/\n]", lambda x: {"/": r"\/", "\n": r"\n"}.get(x[0], x[0]), pattern)
    return f"/{escaped}/"


def _constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema["enum"])


def _types_of(value: float | list[Any] | Schema) -> set[str]:
    if isinstance(value, list | dict):
        return {"array" if isinstance(value, list) else "object"}
    return {"number"} if value % 1 else {"number", "integer"}


def _long_constants(start: Any, root: Schema, *also: str) -> list[float]:
    found = subschemas(start, root, *also)
    return _long_in([[each.get("const"), each.get("enum")] for each in found])


def _long_in(value: Any) -> list[float]:
    if isinstance(value, list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [number for part in parts for number in _long_in(part)]
    return [value] if isinstance(value, int | float) and not is_exact(value) else []


def _refuse(number: float, place: str) -> NoReturn:
    raise GrammarError(
        f"the schema's constant {number!s:.60} has too many digits to be kept exact {place}: "
        "make it a string, or keep it under plain properties, items and anyOf"
    )
