"""Decoding DeepSense HHAR."""
