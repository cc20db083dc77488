"""Scenes and patches: finding them, and cutting them into tiles."""
