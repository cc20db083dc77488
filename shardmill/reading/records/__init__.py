"""Which records a reader gives, in which order, and their bytes."""
