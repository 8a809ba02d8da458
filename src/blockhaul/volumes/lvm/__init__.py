"""Thin logical volumes of LVM, with change tracking from their pool's metadata."""
