"""The public PTransforms that need a job or the publisher."""
