"""Decodes the CSV files of DeepSense HHAR for `shardmill har`."""
