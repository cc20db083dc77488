"""Runs the bundles of a pipeline on a `dask.distributed` cluster."""
