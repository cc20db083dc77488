"""`shardmill report` writes one HTML page about a data set.

`page` is the command, and puts the page together. `sections` writes the tables and charts,
`samples` chooses records and draws pictures of them, and `charts` makes the HTML, SVG and PNG.
"""
