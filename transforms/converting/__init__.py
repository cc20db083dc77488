"""The stage of `shardmill convert`, and the formats of other tools that it writes."""
