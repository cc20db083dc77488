"""What a data set consists of: the manifest, features, scaling and the records' bytes."""
