"""Decoding YouTube-8M and AudioSet."""
