"""Planning and decoding Sentinel-2 tiles and scenes."""
