"""Predictions for tiles, put together as a GeoTIFF."""
