"""The format of a data set: its manifest, features, scaling, records and indexes.

The jobs that write a data set and the readers both use these modules.
"""
