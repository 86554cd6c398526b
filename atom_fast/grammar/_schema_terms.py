"""Formats and `propertyNames` that llguidance would refuse, restated in terms that it takes."""

from typing import Any

Schema = dict[str, Any]


def _uuid(version: str, variant: str) -> str:
    digit = "[0-9a-fA-F]"
    return f"^{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-{variant}{digit}{{3}}-{digit}{{12}}$"


# Pydantic's own formats. They also arrive in the schemas that OpenAI's client makes of a model.
_FORMATS: dict[str, Schema] = {
    "path": {},
    "password": {},
    "binary": {"pattern": r"^[\x00-\x7F]*$"},  # Its length counts bytes.
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{f"uuid{each}": {"pattern": _uuid(each, "[89abAB]")} for each in "1345678"},
}
_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"  # Of Pydantic 2.12. llguidance cannot look ahead.

_BY_FOUR = "[2468][048]|[13579][26]"
DATE = (
    r"([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    rf"|(0[13578]|1[02])-31)|([1-9]\d(0[48]|{_BY_FOUR})|({_BY_FOUR})00)-02-29)"
)
_KEY_PATTERNS = {
    **{name: each.get("pattern", "") for name, each in _FORMATS.items() if "anyOf" not in each},
    "uuid": _uuid("[0-9a-fA-F]", "[0-9a-fA-F]"),
    "date": f"^{DATE}$",
}


def require(schema: Schema, further: Schema) -> None:
    schema.setdefault("allOf", []).append(further)


def restate_string(schema: Schema) -> None:
    if schema.get("format") in _FORMATS and (terms := _FORMATS[schema.pop("format")]):
        require(schema, dict(terms))
    if schema.get("pattern") == _DECIMAL:
        schema["pattern"] = r"^[+-]?\d+(\.\d+)?$"


def restate_keys(schema: Schema, keys: Schema) -> None:
    """`keys` has the constraints of its `propertyNames`. What has no other form is left."""
    keys = {name: value for name, value in keys.items() if (name, value) != ("type", "string")}
    values, named = schema.get("additionalProperties", True), schema.get("properties", {})
    if not keys:
        pass
    elif "patternProperties" in schema:
        return
    elif keys.keys() <= {"enum", "const"}:
        given = keys.get("enum", [keys.get("const")])
        listed = [key for key in given if isinstance(key, str) and keys.get("const", key) == key]
        table = {key: named.get(key, values) for key in (*named, *listed) if key in listed}
        schema.update(properties=table, additionalProperties=False)
    elif not named and (pattern := _key_pattern(keys)) is not None:
        schema.update(patternProperties={pattern: values}, additionalProperties=False)
    else:
        return
    del schema["propertyNames"]


def _key_pattern(keys: Schema) -> str | None:
    if keys.keys() <= {"minLength", "maxLength"}:
        return f"(?s)^.{{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
    return None if len(keys) > 1 else keys.get("pattern", _KEY_PATTERNS.get(keys.get("format", "")))
