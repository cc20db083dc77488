"""The steps behind the public PTransforms, whose elements are pairs `(split, record)`."""
