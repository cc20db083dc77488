"""`shardmill report`: the page, its sections, its charts and its pictures of records."""
