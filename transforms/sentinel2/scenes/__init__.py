"""Finds scenes and patches among the input files, and turns them into records.

A scene is one satellite image. The scenes that share a pixel grid form a location, and a location
is cut into tiles that each hold a time series. A patch is a small image that becomes one record.

Planning starts in `plan`, which uses `folders`, `headers`, `locations` and `labelling` in that
order. Decoding starts in `cutting`, which reads pixels through `observations`. The module `patches`
both plans and decodes `--patches`.
"""
