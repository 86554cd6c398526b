"""A program written against a release keeps working. A failure here is a breaking change."""

import json

import pytest

from atom_fast.cli import main
from tests.release.specimens import DATA
from tests.release.surface import describe, flags, parameters, resolve

# Defaults that CHANGELOG.md announces as changed, by the function's name.
COUNT_PROMPT = {"count_prompt KEYWORD_ONLY False": "count_prompt KEYWORD_ONLY None"}
CHANGED = {"generate": COUNT_PROMPT, "generate_stream": COUNT_PROMPT}


@pytest.fixture(params=sorted((DATA / "releases").iterdir()), ids=lambda folder: folder.name)
def released(request):
    return json.loads((request.param / "surface.json").read_text())


def takes_every_call_of(old, new):
    """Parameters may be added if they have a default and move no positional one.

    One that was required may gain a default.
    """
    bare = [" ".join(each.split(" ", 2)[:2]) for each in new]
    new = [short if short in old else each for each, short in zip(new, bare, strict=True)]

    def positional(listed):
        return [each for each in listed if " POSITIONAL_" in each]

    added = [each.split(" ", 2) for each in new if each not in old]
    return (
        set(old) <= set(new)
        and positional(new)[: len(positional(old))] == positional(old)
        and all(len(each) == 3 or each[1].startswith("VAR_") for each in added)
    )


def test_every_name_can_be_imported_from_where_it_was(released):
    for name in released["names"]:
        room, _, attribute = name.partition(":")
        assert attribute in resolve(f"{room}:__all__")
        if room != "atom_fast.reference" and f"atom_fast:{attribute}" in released["names"]:
            assert resolve(name) is resolve(f"atom_fast:{attribute}")


def test_every_call_and_member_is_still_there(released):
    for name, old in released["definitions"].items():
        new = describe(resolve(name))
        if "call" in old:
            changed = CHANGED.get(name.partition(":")[2], {})
            call = [changed.get(each, each) for each in old["call"]]
            assert takes_every_call_of(call, new["call"]), name
            continue
        assert set(old["bases"]) <= set(new["bases"]), name
        for member, was in old["members"].items():
            now = new["members"].get(member)
            is_call = isinstance(was, list) and isinstance(now, list)
            assert takes_every_call_of(was, now) if is_call else was == now, f"{name}.{member}"


def test_every_command_takes_its_flags(released):
    for name, old in released["commands"].items():
        new = flags(main.commands[name])
        assert not [flag for flag in new.keys() - old.keys() if new[flag]["required"]]
        for flag, was in old.items():
            assert set(was["choices"]) <= set(new[flag]["choices"])
            # An option may gain choices, and may become repeatable.
            assert new[flag]["multiple"] >= was["multiple"]
            widened = {key: was[key] for key in ("choices", "multiple")}
            assert {**new[flag], **widened} == was, f"{name} {flag}"


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        (lambda a, b=1, d=0, *, c=2, e=3: 0, True),
        (lambda a=0, b=1, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, e: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_the_comparison_notices_breaks(new, is_kept):
    assert takes_every_call_of(parameters(lambda a, b=1, *, c=2: 0), parameters(new)) == is_kept
