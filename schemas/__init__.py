"""What each source and each output looks like: declarations and checks, no I/O."""

import importlib
import sys

if __name__ == "schemas":  # see beam_jobs/own_packages.py
    sys.modules[__name__] = importlib.import_module("beam_jobs._schemas")
