"""Raster and vector I/O."""
