"""A grammar that has no way on fails its row alone, and alike with and without drafts."""

import pytest

from atom_fast import Grammar, GrammarError, Vocabulary, generate
from atom_fast.grammar import Matcher
from tests.decoding.test_drafts import eager  # noqa: F401
from tests.decoding.test_generate import ATOMS, GREEDY, tiny

pytestmark = pytest.mark.usefixtures("eager")


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_a_draft_that_reaches_a_dead_end_keeps_the_cause(draft):
    texts = [None if byte == ord("d") else bytes([byte]) for byte in range(256)]
    grammar = Grammar('root ::= "abcde"', Vocabulary([*texts, None, None, None], 258))
    options = {"grammar": grammar, "draft": tiny() if draft == "model" else draft}
    with pytest.raises(GrammarError, match="cannot spell") as caught:
        generate(tiny(), ATOMS, "x", GREEDY, max_new_tokens=9, **options)
    assert caught.value.completions[0].text == "abc"


def test_a_limit_met_while_guessing_is_no_failure(monkeypatch):
    def give_up(_):
        raise GrammarError("llguidance gave up")

    monkeypatch.setattr(Matcher, "forced_bytes", give_up)
    options = {"max_new_tokens": 9, "grammar": 'root ::= "abab"'}
    plain = generate(tiny(), ATOMS, "x", GREEDY, **options)
    assert generate(tiny(), ATOMS, "x", GREEDY, draft="lookup", **options) == plain
