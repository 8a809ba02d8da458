"""A spoke: it connects outward to a hub, and carries its orders out with an `Engine`."""
