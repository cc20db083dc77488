"""The tuned script: what a good engineer would write in a day without Beam.

A process for each core, batched NumPy, ISA-L, and a second pass where floats are scaled by min/max.
It checks the input's checksums. It does not shuffle, take digests, look for repeats, write an
index or wait for the disk, and it stops at the first bad record.
"""
