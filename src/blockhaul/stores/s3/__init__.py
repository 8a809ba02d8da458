"""The S3 store: botocore for settings, credentials and signing, and our own data path."""
