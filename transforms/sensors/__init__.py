"""Raw sensor logs, from their rows to aligned windows."""
