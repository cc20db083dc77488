"""Whether a data set looks right, before it is published: warnings and drift."""
