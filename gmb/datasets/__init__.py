"""Labeled datasets."""
