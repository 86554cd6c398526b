"""The public names, signatures and command-line flags of the package, as plain data."""

import dataclasses
import importlib
import inspect

import atom_fast
from atom_fast.cli import main

ROOMS = ("atoms", "corpus", "decoding", "grammar", "reference", "sampling", "scoring")
_SPECIAL = {f"__{name}__" for name in ("init", "call", "len", "getitem", "iter", "eq", "hash")}


def surface():
    names = {f"atom_fast:{name}" for name in atom_fast.__all__ if name != "reference"}
    for room in ROOMS:
        exported = importlib.import_module(f"atom_fast.{room}").__all__
        names |= {f"atom_fast.{room}:{name}" for name in exported}
    return {
        "names": sorted(names),
        "definitions": {name: describe(resolve(name)) for name in _one_name_each(names)},
        "commands": {name: flags(command) for name, command in main.commands.items()},
    }


def resolve(name):
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def describe(value):
    if not inspect.isclass(value):
        return {"call": parameters(value)}
    members = {}
    for owner in reversed(value.__mro__):
        if owner.__module__.startswith("atom_fast"):
            members |= {name: _member(value, name) for name in vars(owner) if _is_shown(name)}
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value))
        members |= {name: "attribute" for name in fields if _is_shown(name)}
    bases = [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"]
    return {"bases": bases, "members": dict(sorted(members.items()))}


def parameters(function):
    """Each as "name kind default", where a required one has no default."""
    return [
        f"{each.name} {each.kind.name}{'' if each.default is each.empty else f' {each.default!r}'}"
        for each in inspect.signature(function).parameters.values()
    ]


def flags(command):
    """By each spelling of an option, or by an argument's place."""
    found = {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        info = each.to_info_dict()
        default = info["default"]
        facts = {
            "type": info["type"]["name"],
            "default": list(default) if isinstance(default, tuple) else default,
            **{key: info.get(key) for key in ("required", "nargs", "multiple", "is_flag")},
            "choices": list(info["type"].get("choices", ())),
        }
        spellings = [*each.opts, *each.secondary_opts]
        for name in [f"argument {arguments.index(each)}"] if each in arguments else spellings:
            found[name] = facts
    return found


def _one_name_each(names):
    return sorted({id(resolve(name)): name for name in sorted(names)}.values())


def _is_shown(name):
    return name in _SPECIAL or not name.startswith("_")


def _member(owner, name):
    value = getattr(owner, name)
    if inspect.isfunction(value) or inspect.ismethod(value):
        return parameters(value)
    return repr(value) if isinstance(value, int | str) else "attribute"
