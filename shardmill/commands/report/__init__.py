"""`shardmill report`: the page, its charts and its pictures of records."""
