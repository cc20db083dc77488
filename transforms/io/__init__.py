"""Reads a job's input: it lists the files, and reads archives, text, tables and TFRecords."""

from shardmill import storage
from transforms.io import s3_options

storage.take_s3_options_from(s3_options.s3fs_arguments)
