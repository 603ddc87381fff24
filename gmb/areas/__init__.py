"""Zonal statistics and accuracy assessment."""
