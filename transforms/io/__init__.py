"""A job's input: listing files, and reading archives, text, tables and TFRecords."""

from shardmill import storage
from transforms.io import s3_options

storage.take_s3_options_from(s3_options.s3fs_arguments)
