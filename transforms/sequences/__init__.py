"""Decodes sequences from NumPy, HDF5, Parquet and TFRecord files for `shardmill sequences`."""
