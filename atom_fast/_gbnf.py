"""Pickles of `reference.Grammar` from the first release name this module. Nothing imports it."""

from atom_fast.reference.gbnf import Characters

__all__ = ["Characters"]
