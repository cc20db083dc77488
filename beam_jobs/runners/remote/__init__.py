"""A job on a runner that outlives its launcher: what to check first, and how to follow it."""
