"""Input and storage: files, listings, archives, text, tables and TFRecords."""
