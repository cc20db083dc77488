"""What release 0.1.0 promised: programs written for it keep working, and its data sets open.

`format1/` and `surface1.json` came from that release, through `make.py`. A failure here is
mended in the product, never by making them again. These tests import public names only.
"""
