"""Decoding, pooling, analysis and shard writing: plain functions under thin PTransforms."""
