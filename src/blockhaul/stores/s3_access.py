"""One repository's own S3 settings, for a process that reaches several stores."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class S3Access:
    """Each stands in for its standard AWS setting, and the others apply as ever.

    With `profile` or `credentials_file`, keys in the environment are ignored.
    """

    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None
    credentials_file: str | None = None
    config_file: str | None = None
    ca_bundle: str | None = None
    addressing: str | None = None

    def address_of(self, location: str) -> str:
        """`s3://bucket/prefix` with its server, unless that is AWS. Nothing is sent."""
        from blockhaul.stores.s3.settings import Settings, new_session, split_location  # slow

        bucket, prefix = split_location(location)
        server = Settings(new_session(self), bucket, self).server
        return f"s3://{bucket}/{prefix}".rstrip("/") + (f" at {server}" if server else "")
