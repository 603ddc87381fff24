"""Segmentation networks and their checkpoints, independent of raster I/O."""
