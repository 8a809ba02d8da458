"""Many spokes in one process: the real spoke's code, on an engine that moves no data."""
