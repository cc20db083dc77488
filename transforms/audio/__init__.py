"""Decoding clips and STFT records."""
