"""Things with a size and bytes: the Volume and Source interfaces and their back ends."""
