"""Give a model in service what it saw in training."""

from beam_jobs.serving.transform import Transform, load_transform

__all__ = ["Transform", "load_transform"]
