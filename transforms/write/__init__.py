"""The write stage: sorted records become shards."""
