"""Stages that change a published data set without its input, by copying its records."""
