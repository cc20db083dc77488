"""The output folder: locking, publishing and repair."""
