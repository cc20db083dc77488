"""From serialized records to NumPy arrays."""
