"""Where objects are kept: the Store interface, its back ends and its wrappers."""
