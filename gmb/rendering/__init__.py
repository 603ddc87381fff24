"""Colormaps, layers, XYZ tiles and previews."""
