"""The write stage, which turns the sorted chunks into shards."""
