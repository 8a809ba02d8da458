"""NVMe over TCP from a target's side, with no I/O. All integers are little-endian."""
