"""Collections of `(split, record)`, for a pipeline of one's own."""
