"""Declares and checks options, input formats and output features. Nothing here reads data."""

import importlib
import sys

# beam_jobs/own_packages.py explains why this package is loaded under another name.
if __name__ == "schemas":
    sys.modules[__name__] = importlib.import_module("beam_jobs._schemas")
