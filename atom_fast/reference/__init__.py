"""The oracles: plain Python and NumPy that define the right answer, written to be read."""
