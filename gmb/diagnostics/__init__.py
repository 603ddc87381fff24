"""Analysis of a model's memory bank."""
