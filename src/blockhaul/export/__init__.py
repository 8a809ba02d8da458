"""Serving volumes as disks, over NBD and NVMe/TCP."""
