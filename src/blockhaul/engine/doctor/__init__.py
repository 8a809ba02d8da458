"""Measuring the source, the CPU and the store one after another, to name the slowest."""
