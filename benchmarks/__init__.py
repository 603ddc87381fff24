"""Speed benchmarks, each compared with a baseline."""
