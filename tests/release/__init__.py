"""Programs that were written for a release keep working, and the release's data sets open whole.

Release 0.1.0 wrote `format1/` and `surface1.json`, and release 0.2.0 wrote `format2/` and
`surface2.json`, each through `make.py`. A failure here is mended in the product, never by making
those files again. The tests of both promises import public names only.
"""
