"""A `dask.distributed` cluster as the executor of a pipeline's bundles."""
