"""`info`, `verify`, `head` and `report`: commands that look into data, without Beam."""
