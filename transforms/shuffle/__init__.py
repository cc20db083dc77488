"""Mixing: runs of records that are sorted by a hash, and merging them."""
