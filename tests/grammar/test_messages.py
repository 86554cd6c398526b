import pickle

import pytest

from atom_fast import Grammar, GrammarError, Vocabulary

BYTES = Vocabulary.atom_stream()


@pytest.mark.parametrize(
    "text", ['root ::= "a\nb ::= "b"\nc ::= "c"', "root ::= [a-z x\nx ::= [0-9]"]
)
def test_a_missing_closer_is_reported_where_it_opened(text):
    with pytest.raises(GrammarError, match=r"line 1, column 10: .* never closed"):
        Grammar(text, BYTES)


def test_a_token_that_fails_after_its_first_byte():
    with pytest.raises(GrammarError, match="only its start fits"):
        Grammar('root ::= "ab"', Vocabulary([b"ac", None], 1)).matcher().accept(0)


def test_a_pickle_has_the_schema_as_it_was_compiled():
    schema = {"type": "integer"}
    grammar = Grammar.from_json_schema(schema, BYTES)
    schema["type"] = "string"
    assert (
        pickle.loads(pickle.dumps(grammar)).matcher().bitmask().equal(grammar.matcher().bitmask())
    )
