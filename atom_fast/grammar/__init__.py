"""Grammars, vocabularies and matchers. They meet the sampler only through the bitmask."""

from typing import TYPE_CHECKING

from atom_fast._gbnf import GrammarError
from atom_fast._lazy import lazy_exports

if TYPE_CHECKING:
    from atom_fast.grammar._grammar import Grammar
    from atom_fast.grammar._matcher import Matcher
    from atom_fast.grammar._processor import GrammarSampler
    from atom_fast.grammar._vocabulary import Vocabulary

__all__ = ["Grammar", "GrammarError", "GrammarSampler", "Matcher", "Vocabulary"]

__getattr__ = lazy_exports(
    __name__,
    {
        "Grammar": "_grammar",
        "GrammarSampler": "_processor",
        "Matcher": "_matcher",
        "Vocabulary": "_vocabulary",
    },
)
