"""Formats that several jobs read."""
