"""`make bench`: shardmill beside what people use instead."""
