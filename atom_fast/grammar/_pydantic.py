"""A JSON Schema under which a Pydantic model accepts every output. Only this file needs pydantic.

The model's own schema is too loose for that: it allows any further field and any key of a dict,
and leaves out what JSON Schema has no word for. Its core schema still has those constraints.
"""

import decimal
import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from atom_fast._base.errors import GrammarError
from atom_fast.grammar._schema import Schema, fields_of, subschemas, target_of
from atom_fast.grammar._schema_terms import DATE, require

_REFUSED = "x-refused"  # Holds what cannot be enforced, until the field's name is known.
_OPAQUE_TYPES = ("json", "complex", "is-subclass")
_OPAQUE_CHECKS = {
    "PathType": "whether a path exists",
    "import_string": "whether a name can be imported",
    "ByteSize": "the unit of a ByteSize",
}

# Pydantic leaves these in a schema under its own names where a union or a validator comes first.
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_BOUNDS |= {"multiple_of": "multipleOf"}
_DIGITS = ("max_digits", "decimal_places")
_MOST_PLACES = 8  # Of a multipleOf, and half as many where several meet.
# llguidance writes no exponent between bounds, and 1e999 would be read as infinity.
_FINITE = {"minimum": -(2**63), "maximum": 2**63}

_CLOCK = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?"
_LABEL = "[a-z0-9]+(-[a-z0-9]+)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# A last label that starts with a digit could be read as a number.
_HOST = rf"(({_LABEL}\.)*[a-z](-?[a-z0-9])*|{_OCTET}(\.{_OCTET}){{3}})"
_AUTHORITY = rf"(\w+(:\w+)?@)?{_HOST}(:[1-5]?\d{{1,4}})?"
_PATH = r"[\w.~%!$&'()*+,;=:@/?#-]*"
# Mail takes no address under .arpa, .invalid, .local, .localhost, .onion or .test.
_TOP_LEVEL = (
    "[a-z]{2,3}|([b-hjkmnp-su-z]|a[a-qs-z]|i[a-mo-z]|in[a-uw-z]|l[a-np-z]|lo[abd-z]"
    "|o[a-mo-z]|on[a-hj-z]|t[a-df-z]|te[a-rt-z])[a-z]+"
)
_NARROWER_FORMATS: dict[str, Schema] = {
    "email": {"pattern": rf"^[\w.+-]+@({_LABEL}\.)+({_TOP_LEVEL})$", "maxLength": 64},
    "duration": {"pattern": r"^([A-Z]+\d{1,5})+[A-Z]$"},
}
_KEYS_AS_TEXT = {
    "integer": {"pattern": r"^(0|-?[1-9]\d*)$"},
    "number": {"pattern": r"^-?(0|[1-9]\d*)(\.\d+)?$"},
    "boolean": {"enum": ["true", "false"]},
}


def model_schema(model: Any) -> Schema:
    root: Schema = model.model_json_schema(schema_generator=_Generator)
    for schema in list(subschemas(root, root)):
        _narrow_object(schema, root)
        _narrow_number(schema)
        if "discriminator" in schema and "oneOf" in schema:
            _require_tag(schema, schema.pop("discriminator")["propertyName"], root)
            schema["anyOf"] = schema.pop("oneOf")  # The tags tell them apart.
        if narrower := _NARROWER_FORMATS.get(schema.get("format", "")):
            require(schema, dict(narrower))
    if any(_REFUSED in each for each in subschemas(root, root)):
        for name, field in [*fields_of(root), (model.__name__, root)]:
            for each in subschemas(field, root):
                if _REFUSED in each:
                    raise GrammarError(f"in {name}: a grammar cannot enforce {each[_REFUSED]}")
    return root


class _Generator(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> Schema:
        found, kind = super().generate_inner(schema), schema["type"]
        check = schema["function"]["function"] if kind.startswith("function-") else None
        if kind in _OPAQUE_TYPES:
            return {**found, _REFUSED: f"the type {kind!r}"}
        if what := _OPAQUE_CHECKS.get(getattr(check, "__qualname__", "").partition(".")[0]):
            return {**found, _REFUSED: what}
        if kind in ("date", "time", "datetime", "timedelta"):
            if schema.keys() & {*_BOUNDS, "now_op"}:
                return {**found, _REFUSED: f"a bound on a {kind}"}
            if isinstance(schema.get("tz_constraint"), int):
                return {**found, _REFUSED: "a fixed time zone"}
        return found

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {_REFUSED: f"a type that has no JSON form, {error_info}"}

    def default_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])  # A default need not be JSON.

    def model_field_schema(self, schema: Any) -> Schema:
        found, alias = super().model_field_schema(schema), schema.get("validation_alias")
        if isinstance(alias, list):
            paths = alias if isinstance(alias[0], list) else [alias]
            config = self._config.config_dict
            by_name = config.get("validate_by_name") or config.get("populate_by_name")
            if min(map(len, paths)) > 1 and not by_name:
                return {**found, _REFUSED: "an AliasPath"}
        return found

    def chain_schema(self, schema: Any) -> Schema:
        """A pattern that follows a validator or a union is a later step."""
        later = [step.get("schema", {}) for step in schema["steps"][1:]]
        patterns = [self.str_schema(step) for step in later if "pattern" in step]
        first = super().chain_schema(schema)
        return {"allOf": [first, *patterns]} if patterns else first

    def str_schema(self, schema: Any) -> Schema:
        found = super().str_schema(schema)
        lengths = {
            "minLength": self._config.str_min_length,
            "maxLength": self._config.str_max_length,
        }
        found = {name: length for name, length in lengths.items() if length} | found
        is_stripped = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        if is_stripped and found.keys() & {"minLength", "pattern"}:
            require(found, {"pattern": r"(?s)^(\S(.*\S)?)?$"})
        return found

    def float_schema(self, schema: Any) -> Schema:
        found = super().float_schema(schema)
        return found if schema.get("allow_inf_nan", self._config.allow_inf_nan) else _FINITE | found

    def decimal_schema(self, schema: Any) -> Schema:
        """A number, as bounds do not hold for a string."""
        given = {name: schema[name] for name in (*_BOUNDS, *_DIGITS) if name in schema}
        return {"type": "number", **_FINITE, **{name: float(x) for name, x in given.items()}}

    def datetime_schema(self, schema: Any) -> Schema:
        if schema.get("tz_constraint") != "naive":
            return super().datetime_schema(schema)
        return {"type": "string", "pattern": f"^{DATE}T{_CLOCK}$"}

    def url_schema(self, schema: Any) -> Schema:
        found = super().url_schema(schema)
        schemes = schema.get("allowed_schemes")
        # A file has no port. Of the other schemes that start with f, only ftp is in use.
        hosted = [re.escape(each) for each in schemes or () if each != "file"]
        hosted = hosted if schemes else ["[a-eg-z][a-z0-9+]*", "ftps?"]
        forms = [f"({'|'.join(hosted)})://{_AUTHORITY}([/?#]{_PATH})?"] * bool(hosted)
        if not schema.get("host_required") and "file" in (schemes or ["file"]):
            forms.append(f"file:///{_PATH}")
        del found["format"]
        return {**found, "pattern": f"^({'|'.join(forms)})$"}

    def set_schema(self, schema: Any) -> Schema:
        found = super().set_schema(schema)
        if found.get("minItems", 0) > 1:
            return {**found, _REFUSED: "a set's min_length, as items may be repeated"}
        del found["uniqueItems"]  # Pydantic drops the repeated ones.
        scalars = {"type": ["string", "number", "boolean", "null"]}
        return {**found, "items": found["items"] or scalars}  # A list has no hash.

    def dict_schema(self, schema: Any) -> Schema:
        keys, values = (
            self.generate_inner(schema.get(part, {"type": "any"}))
            for part in ("keys_schema", "values_schema")
        )
        found = {"type": "object", "propertyNames": keys, "additionalProperties": values}
        self.update_with_validations(found, schema, self.ValidationsMapping.object)
        return found

    frozenset_schema = set_schema
    counter_schema = frozendict_schema = ordered_dict_schema = dict_schema


def _narrow_object(schema: Schema, root: Schema) -> None:
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    if "propertyNames" not in schema:
        return
    given = schema["propertyNames"]
    keys = target_of(given.get("$ref"), root) or given
    if {"type": "string"} in keys.get("anyOf", ()):
        keys = {}
    elif keys.get("type") in _KEYS_AS_TEXT and len(keys) == 1:
        keys = _KEYS_AS_TEXT[keys["type"]]
    elif keys.get("type") == "integer" and "$ref" in given and "enum" in keys:
        keys = {"enum": list(map(str, keys["enum"]))}  # An enum reads these, but not a Literal.
    elif keys and (keys.get("type") != "string" or _REFUSED in keys):
        schema[_REFUSED] = "the type of the dict's keys"
    schema["propertyNames"] = keys


def _narrow_number(schema: Schema) -> None:
    for name in sorted(schema.keys() & _BOUNDS):
        if isinstance(bound := schema.pop(name), int | float):
            require(schema, {_BOUNDS[name]: bound})
        else:
            schema[_REFUSED] = f"{name}={bound!r}"
    digits, places = (schema.pop(name, None) for name in _DIGITS)
    if places is not None:
        require(schema, _with_digits(None if digits is None else digits - places, places))
    elif digits is not None:
        splits = range(min(int(digits), _MOST_PLACES // 2 + 1))
        require(schema, {"anyOf": [_with_digits(digits - each, each) for each in splits]})


def _with_digits(whole: float | None, places: float) -> Schema:
    step = decimal.Decimal(10) ** -min(int(places), _MOST_PLACES)
    if whole is None:
        return {"multipleOf": float(step)}
    most = float(10 ** int(whole) - step) if whole + places <= 15 else 10 ** int(whole) - 1
    found = {"multipleOf": float(step), "minimum": -most, "maximum": most}
    # Pydantic counts a whole digit in 0, though not in 0.5.
    return (
        found if whole else {**found, "anyOf": [{"exclusiveMinimum": 0}, {"exclusiveMaximum": 0}]}
    )


def _require_tag(schema: Schema, tag: str, root: Schema) -> None:
    """A union reads the tag from the input, even where its model has a default."""
    schema = target_of(schema.get("$ref"), root) or schema
    if tag in schema.get("properties", ()) and tag not in schema.setdefault("required", []):
        schema["required"].append(tag)
    for member in (*schema.get("oneOf", ()), *schema.get("anyOf", ())):
        _require_tag(member, tag, root)
