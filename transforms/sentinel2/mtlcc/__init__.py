"""Reads folders in the layout of the MTLCC data set, whose tiles are already cut."""
