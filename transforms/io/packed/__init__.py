"""Reads the members of tar and ZIP archives without unpacking them to disk."""
