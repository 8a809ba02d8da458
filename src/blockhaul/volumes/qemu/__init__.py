"""Disk images and running machines, read through QEMU."""
