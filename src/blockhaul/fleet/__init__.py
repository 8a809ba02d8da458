"""Backups for many machines: a hub that schedules them, and spokes that run them."""
