"""Plans and decodes the input of `shardmill sentinel2`.

The package `mtlcc` reads tiles that are already cut. The package `scenes` cuts whole scenes into
tiles, and reads patches. The modules beside those two packages open rasters, polygons and text
files, and convert their values.
"""
