"""A module for each command: its output, and a function that returns the exit status."""
