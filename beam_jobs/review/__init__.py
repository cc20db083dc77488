"""Checks whether a data set looks right before it is published, and measures drift."""
