"""Random JSON Schemas, random outputs under them, and the jsonschema package as their judge."""

import datetime
import json
from decimal import Decimal

import jsonschema

from atom_fast import Grammar, GrammarError
from tests.grammar.tokenizing import allowed, byte_vocabulary

# Whole tokens lead a random walk to what single bytes would never spell.
TRAPS = [
    *("\\u0061", "\\u000a", "\\u001c", "\\n", "\\r", "\\/", "é", "٣", "🦀", "\x85", "\ufeff"),
    *('"a"', '"b"', '"\\u0061"', '"ab"', "-02-29", "0000", "1900", ":60", "9" * 20, "0" * 20),
]
VOCABULARY = byte_vocabulary(*(text.encode() for text in TRAPS))
_EOS = 256
_WEIGHTS = dict.fromkeys([*b'"]},', _EOS], 30) | dict.fromkeys([*b"0.9-", *range(257, 300)], 8)

_LARGE = [2**53 + 1, -(2**53) - 1, 1311768467463790321, 2**63 - 1, -(2**63), 2**64, 1e23, 10**30]
_PATTERNS = [
    *(r"^\w{1,3}$", r"^\W$", r"^\D\d$", r"^\S\s$", r"^[^\s\d]$", r"^[^\W_]$", r"^[\S]{2}$", "^.$"),
    *("^a|b$", "a", r"^[^\n]{2}$", r'^["\\/]$', "^(é|🦀)+$", r"^[\w.-]+$", "^[^a]$", r"^\[.\]$"),
]
_FORMATS = ["date", "time", "date-time", "email", "ipv4", "ipv6", "uuid", "hostname", "duration"]
_KEYS = ["a", "b", "ab", "é", "\n", 'q"/']


def random_number(rng):
    return rng.choice(
        [
            rng.randint(-2, 2),
            rng.randint(-2, 2),
            rng.randint(-1200, 1200),
            round(rng.uniform(-2, 2), rng.randint(1, 3)),
            rng.uniform(-1, 1) * 10 ** rng.randint(-25, 19),
            rng.choice(_LARGE),
        ]
    )


def random_value(rng, depth=1):
    if depth and rng.random() < 0.2:
        values = [random_value(rng, depth - 1) for _ in range(rng.randint(0, 2))]
        return rng.choice([values, dict(zip(_KEYS, values, strict=False))])
    return rng.choice([random_number(rng), random_number(rng), rng.choice([None, True, *_KEYS])])


def random_schema(rng, depth=2, kind=None):
    """It may refer to "#/$defs/shared"."""

    def inner(kind=None):
        return rng.random() < 0.7 if rng.random() < 0.1 else random_schema(rng, depth - 1, kind)

    def some(share, **choices):
        return {key: make() for key, make in choices.items() if rng.random() < share}

    def count():
        return rng.randint(0, 3)

    simple = ["number", "number", "integer", "string", "constant"]
    kind = kind or rng.choice(simple + ["object", "object", "array", "join", "join"] * (depth > 0))
    schema = {"type": rng.choice([kind, kind, kind, [kind, "null"]])}
    if kind in ("number", "integer"):
        low = random_number(rng)
        high = rng.choice([low + rng.choice([0, 0.001, 0.5, 1, 700]), abs(random_number(rng))])
        low, high = (low, high) if rng.random() < 0.5 else (-high, -low)
        schema |= some(0.45, minimum=lambda: low, exclusiveMinimum=lambda: low)
        schema |= some(0.45, maximum=lambda: high, exclusiveMaximum=lambda: high)
        steps = [1, 3, 10, 0.5, 0.01, 1.5, 0.003, 1000, 1e-7, 4_000_000_007, 2**32 + 3]
        return schema | some(0.25, multipleOf=lambda: rng.choice(steps))
    if kind == "string":
        if rng.random() < 0.3:
            return schema | {"format": rng.choice(_FORMATS)}
        schema |= some(0.6, pattern=lambda: rng.choice(_PATTERNS))
        return schema | some(0.3, minLength=count, maxLength=count)
    if kind == "constant":
        values = [random_value(rng) for _ in range(rng.randint(1, 3))]
        schema = rng.choice([{"enum": values}, {"const": values[0]}])
        return schema | some(0.1, type=lambda: "integer", minimum=lambda: 0)
    if kind == "array":
        schema |= some(0.8, items=inner) | some(0.2, prefixItems=lambda: [inner(), inner()])
        return schema | some(0.4, minItems=count, maxItems=count)
    if kind == "object":
        keys = rng.sample(_KEYS, count())
        schema["properties"] = {key: inner() for key in keys}
        schema["required"] = [key for key in _KEYS if rng.random() < (0.6 if key in keys else 0.03)]
        schema |= some(0.15, minProperties=count, maxProperties=count)
        schema |= some(0.15, patternProperties=lambda: {rng.choice(["^a", "b", r"^\w"]): inner()})
        return schema | some(0.5, additionalProperties=inner)
    shared = rng.choice([None, "number", "string", "object", "array"])
    if rng.random() < 0.25:
        return {"$ref": "#/$defs/shared"} | (random_schema(rng, 0) if rng.random() < 0.3 else {})
    schema = {rng.choice(["allOf", "anyOf", "oneOf"]): [inner(shared), inner(shared)]}
    return schema | (random_schema(rng, depth - 1, shared) if rng.random() < 0.2 else {})


def random_document(rng):
    return random_schema(rng) | {"$defs": {"shared": random_schema(rng, 0)}}


def outputs_under(schema, rng, count):
    """Those of `count` random walks that end. There are none if the schema is refused."""
    try:
        grammar = Grammar.from_json_schema(schema, VOCABULARY)
    except GrammarError:
        return
    for _ in range(count):
        matcher, text = grammar.matcher(), b""
        for _ in range(80):
            options = allowed(matcher)
            (token,) = rng.choices(options, [_WEIGHTS.get(each, 1) for each in options])
            if token == _EOS:
                yield text.decode()
                break
            matcher.accept(token)
            text += VOCABULARY.tokens[token]


_CHECKER = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])


@_CHECKER.checks("date-time", ValueError)
def _is_date_time(value):
    return not isinstance(value, str) or datetime.datetime.fromisoformat(value[:19].upper())


@_CHECKER.checks("time", ValueError)
def _is_time(value):
    return not isinstance(value, str) or datetime.time.fromisoformat(value[:8])


class _Written(float):
    """Keeps its digits for multipleOf, which floats get wrong: 0.07 / 0.01 is not 7."""

    def __init__(self, text):
        self.text = text


def _multiple_of(validator, step, value, schema):
    if validator.is_type(value, "number"):
        top, bottom = Decimal(getattr(value, "text", value)).as_integer_ratio()
        step_top, step_bottom = Decimal(repr(step)).as_integer_ratio()
        if top * step_bottom % (bottom * step_top):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def faults_of(text, schema):
    usual = jsonschema.validators.validator_for(schema)
    judge = jsonschema.validators.extend(usual, {"multipleOf": _multiple_of})
    errors = judge(schema, format_checker=_CHECKER).iter_errors(
        json.loads(text, parse_float=_Written)
    )
    return [error.message for error in errors]
