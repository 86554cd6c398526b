"""Merging and counting phrases of ids."""

from atom_fast.reference.phrases import count_phrases, merge_phrases

__all__ = ["count_phrases", "merge_phrases"]
