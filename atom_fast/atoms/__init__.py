"""The compiled atomizer."""
