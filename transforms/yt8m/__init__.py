"""Decodes YouTube-8M and AudioSet records for `shardmill yt8m`."""
