"""The commands that inspect data: `info`, `verify`, `head`, `diff` and `report`.

They need neither Beam nor TensorFlow, so `shardmill-reader` offers them too.
"""
