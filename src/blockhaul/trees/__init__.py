"""Trees of files, and streams: their interface, and those on this machine."""
