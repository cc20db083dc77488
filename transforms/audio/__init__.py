"""Decodes audio clips and existing STFT records for `shardmill audio`."""
