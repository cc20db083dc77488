"""Runs a pipeline on local threads or processes, on Dask, or on a remote runner such as Flink."""
