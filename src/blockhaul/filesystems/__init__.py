"""The files inside a volume: its partitions, its LVM volumes and their filesystems."""
