"""The operator. Each step follows from what the cluster stores, so it may be killed at any time."""
