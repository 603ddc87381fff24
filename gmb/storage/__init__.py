"""Atomic writes, locks, hashes, caches and versioned records."""
