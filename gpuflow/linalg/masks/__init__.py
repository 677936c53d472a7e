"""Masks: from their keys to the tiles that they keep, for masked products and attention."""
