"""Where a bucket is, from its location and the standard AWS settings.

No botocore client is made, since its service model takes longer to load than a small backup takes
to run. A location or URL that is refused is never quoted: it may hold a secret.
"""

import os
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult

from botocore.exceptions import BotoCoreError
from botocore.loaders import Loader
from botocore.session import Session

from blockhaul.runtime.errors import UsageError
from blockhaul.stores.s3.transport import Origin, split_url
from blockhaul.stores.s3_access import S3Access

REGION = re.compile(r"[A-Za-z0-9][\w-]{0,62}", re.ASCII)
# Old AWS buckets and Ceph's may have capitals and underscores, which a host name may not.
_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]{1,253}[A-Za-z0-9]", re.ASCII)
_HOST_LABEL = re.compile(r"[a-z0-9-]{3,63}")
_DIRECTORY_BUCKET = re.compile(r".+--([a-z0-9-]+)--xa?-s3")  # or its access point


def split_location(location: str) -> tuple[str, str]:
    """The bucket, and the prefix of every key: empty, or ending in a slash."""
    bucket, _, path = location[len("s3://") :].partition("/")
    path = path.rstrip("/")
    if ":" in bucket or "@" in bucket or "?" in location:
        raise UsageError(
            "an S3 location holds no credentials, host or options; give s3://bucket/prefix, with "
            "the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY and the server in "
            "AWS_ENDPOINT_URL"
        )
    if not _BUCKET.fullmatch(bucket) or ".." in bucket:
        raise UsageError(
            "the S3 location has no valid bucket name (3 or more letters, digits, dots and "
            "hyphens); give s3://bucket/prefix"
        )
    # Servers and proxies disagree on what such paths mean.
    if path and (not path.isprintable() or {"", ".", ".."} & set(path.split("/"))):
        raise UsageError(
            "the prefix of an S3 location cannot hold control characters, or a part that is "
            "empty, '.' or '..'; give s3://bucket/prefix"
        )
    return bucket, path and path + "/"


def new_session(access: S3Access | None = None) -> Session:
    session, access = Session(), access or S3Access()
    # botocore reads only AWS_DEFAULT_REGION, and ignores the environment's keys given a profile.
    for name, value in {
        "region": access.region or os.environ.get("AWS_REGION"),
        "profile": access.profile or ("default" if access.credentials_file else None),
        "credentials_file": access.credentials_file,
        "config_file": access.config_file,
        "ca_bundle": access.ca_bundle,
    }.items():
        if value:
            session.set_config_variable(name, value)
    return session


@dataclass(frozen=True)
class Route:
    """How requests reach a bucket. `path` is what precedes `/key`."""

    origin: Origin
    path: str
    region: str


class Settings:
    def __init__(self, session: Session, bucket: str, access: S3Access | None = None) -> None:
        self.bucket = bucket
        self._access = access = access or S3Access()
        zonal = _DIRECTORY_BUCKET.fullmatch(bucket)
        self.zone = zonal[1] if zonal else None  # of a directory bucket
        try:
            profile = session.get_scoped_config()
            self._endpoint = _endpoint(session, profile, access.endpoint)
            self._virtual = self._is_virtual(_section(profile, "s3").get("addressing_style"))
            self._fips = session.get_config_variable("use_fips_endpoint")
            self._dualstack = session.get_config_variable("use_dualstack_endpoint")
            self.ca_bundle: str | None = session.get_config_variable("ca_bundle") or None
            region = session.get_config_variable("region")
            self.region: str = "us-east-1" if region in (None, "", "aws-global") else region
        except BotoCoreError as error:
            raise UsageError(f"cannot read the AWS settings: {error}; correct them") from None
        if not REGION.fullmatch(self.region):
            raise UsageError("the AWS region is not a valid name; set AWS_REGION, as in us-east-1")

    @property
    def server(self) -> str | None:
        """None for AWS."""
        url = self._endpoint
        return url and f"{Origin(url.scheme, url.hostname or '', url.port)}{url.path.rstrip('/')}"

    def route(self, region: str) -> Route:
        url = self._endpoint or split_url(f"https://{self._aws_host(region)}", "the AWS endpoint")
        host, path = url.hostname or "", url.path.rstrip("/")
        if self._virtual:
            host = f"{self.bucket}.{host}"
        else:
            path = f"{path}/{self.bucket}"
        return Route(Origin(url.scheme, host, url.port), path, region)

    def _aws_host(self, region: str) -> str:
        service = "s3express" if self.zone else "s3"
        service += "-fips" if self._fips else ""
        service += f"-{self.zone}" if self.zone else ""
        service += ".dualstack" if self._dualstack else ""
        domains = (
            partition["outputs"]["dnsSuffix"]
            for partition in Loader().load_data("partitions")["partitions"]
            if re.match(partition["regionRegex"], region)
        )
        return f"{service}.{region}.{next(domains, 'amazonaws.com')}"

    def _is_virtual(self, configured: str | None) -> bool:
        style = self._access.addressing or os.environ.get("BLOCKHAUL_S3_ADDRESSING")
        style = style or configured or "auto"
        if style not in ("auto", "path", "virtual"):
            raise UsageError(
                f"the S3 addressing style cannot be {style!r}; set BLOCKHAUL_S3_ADDRESSING, or "
                "the profile's s3.addressing_style, to auto, path or virtual"
            )
        if style == "auto":  # a wildcard certificate covers one label, so no dots
            return self._endpoint is None and bool(_HOST_LABEL.fullmatch(self.bucket))
        host = self._endpoint.hostname if self._endpoint else None
        numeric = re.fullmatch(r"[\d.]+|.*:.*", host or "")
        if style == "virtual" and (
            numeric or not re.fullmatch(r"[a-z0-9.-]{3,63}", self.bucket, re.ASCII)
        ):
            raise UsageError(
                f"{self.bucket}.{host or 's3.amazonaws.com'} cannot be a host name; set "
                "BLOCKHAUL_S3_ADDRESSING=path"
            )
        return style == "virtual"


def _endpoint(session: Session, profile: dict[str, Any], given: str | None) -> SplitResult | None:
    if not given and session.get_config_variable("ignore_configured_endpoint_urls"):
        return None
    text = given or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not text and (name := profile.get("services")):
        if not (services := _section(_section(session.full_config, "services"), str(name))):
            raise UsageError(f"the AWS config file has no section [services {name}]; add it")
        text = _section(services, "s3").get("endpoint_url")
    if not (text := text or profile.get("endpoint_url")):
        return None
    url = split_url(str(text), "the S3 endpoint (AWS_ENDPOINT_URL)")
    if "@" in url.netloc:
        raise UsageError(
            "the S3 endpoint cannot hold credentials; put them in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY"
        )
    return url


def _section(parent: dict[str, Any], name: str) -> dict[str, Any]:
    section = parent.get(name)
    return section if isinstance(section, dict) else {}
