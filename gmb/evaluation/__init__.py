"""Metrics, model comparison and profiling."""
