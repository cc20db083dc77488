"""Sorting across units: merging a split's many runs, and finding what is there twice."""
