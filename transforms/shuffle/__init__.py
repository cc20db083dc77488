"""The stages that sort across units: one merges chunks, and the other finds repeated records."""
