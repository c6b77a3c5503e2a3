"""Writes the reference parts of docs/ from the source. The product does not import it."""
