"""The decode stage: units of input become staged runs and counts."""
