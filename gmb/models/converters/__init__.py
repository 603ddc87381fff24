"""Converters from other frameworks' checkpoints."""
