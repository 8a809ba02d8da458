"""A whole fleet of real processes, under random faults. benchmarks/README.md has the method."""
