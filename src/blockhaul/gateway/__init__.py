"""An S3 server that lets many tenants share one store without holding the keys to it."""
