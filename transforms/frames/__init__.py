"""Pools sequences of frames into views, for `shardmill yt8m` and `shardmill sequences`."""
