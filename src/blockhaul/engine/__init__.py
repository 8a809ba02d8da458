"""The operations: each takes an open repository and returns a frozen result."""
