"""MTLCC folders: tiles that are cut already."""
