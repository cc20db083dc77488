"""Decoding, pooling, analysis and shard writing: plain functions under thin PTransforms."""

import importlib
import sys

if __name__ == "transforms":  # see beam_jobs/own_packages.py
    sys.modules[__name__] = importlib.import_module("beam_jobs._transforms")
