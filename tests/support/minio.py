"""A MinIO server for tests."""
