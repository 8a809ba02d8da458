"""The section [blockhaul] of cinder.conf. With no location, the old driver's store is used."""

import math
import os
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from oslo_config import cfg

from blockhaul.cinder.budget import shared_budget
from blockhaul.cinder.messages import Settings
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.machine import available_cpus
from blockhaul.runtime.units import parse_duration, parse_iops, parse_rate, parse_size

CONF = cfg.CONF
_Value = TypeVar("_Value")

_OPTIONS = [
    cfg.StrOpt(
        "location",
        help="s3://BUCKET/PREFIX, or a directory such as an NFS mount. By default, blockhaul/ in "
        "the store that the options of the S3, NFS or posix driver name.",
    ),
    cfg.StrOpt("s3_endpoint_url", help="The S3 server of location. By default, AWS."),
    cfg.StrOpt("s3_access_key", secret=True, help="By default, from the AWS credential chain."),
    cfg.StrOpt("s3_secret_key", secret=True, help="The secret of s3_access_key."),
    cfg.StrOpt("s3_region", help="By default, from the AWS settings, or us-east-1."),
    cfg.StrOpt("s3_ca_file", help="The certificates that vouch for the S3 server."),
    cfg.StrOpt(
        "key_file",
        help="The secret of all repositories, the same on every backup host. By default "
        "$state_path/blockhaul.key, which is generated for a new store. Keep a copy elsewhere.",
    ),
    cfg.StrOpt("password", secret=True, help="In place of key_file."),
    cfg.StrOpt(
        "repositories",
        default="project",
        choices=[
            ("project", "One for each project, so that projects share no data."),
            ("shared", "One for all, which dedupes across projects."),
        ],
        help="Where new backups go.",
    ),
    cfg.IntOpt(
        "jobs", default=10, min=1, max=256, help="Backups, restores and prunes that run at once."
    ),
    cfg.StrOpt("memory", default="2G", help="For all jobs of this host together."),
    cfg.FloatOpt("cpus", min=0.01, max=1024, help="For all jobs together. By default, all cores."),
    cfg.StrOpt("limit_upload", default="off", help="For all jobs together, such as 100MiB/s."),
    cfg.StrOpt("limit_download", default="off", help="For all jobs together, such as 1Gbit/s."),
    cfg.StrOpt("limit_read", default="off", help="The rate at which all jobs read volumes."),
    cfg.StrOpt("limit_iops", default="off", help="Reads and writes of volumes a second."),
    cfg.StrOpt("compression", default="auto", help="auto, off, or a zstd level from -7 to 19."),
    cfg.StrOpt("retry_for", default="5m", help="How long an outage of the store a job outlasts."),
    cfg.StrOpt(
        "imported_driver",
        help="The old backup driver whose exported records are imported, if there are any.",
    ),
]
CONF.register_opts(_OPTIONS, group="blockhaul")


def list_opts() -> list[tuple[str, list[Any]]]:
    """For oslo-config-generator."""
    return [("blockhaul", _OPTIONS)]


def state_directory(name: str) -> str:
    return os.path.join(CONF.state_path, "blockhaul", name)


def read_settings() -> Settings:
    """For one of the service's processes, which gets an equal part of the host's budget."""
    own, workers = CONF.blockhaul, getattr(CONF, "backup_workers", 1)
    if own.password and own.key_file:
        raise UsageError("[blockhaul] has both key_file and password; give one")
    rates = {name: _parsed(f"limit_{name}", parse_rate) for name in ("upload", "download", "read")}
    rates["iops"] = _parsed("limit_iops", parse_iops)
    location, environment = _own_store() if own.location else _old_store()
    settings = Settings(
        location=location,
        environment={name: value for name, value in environment.items() if value},
        password=own.password or None,
        key_file=own.key_file or os.path.join(CONF.state_path, "blockhaul.key"),
        may_generate_key=not (own.password or own.key_file),
        notes=state_directory("prunes"),
        cpus=(own.cpus or available_cpus()) / workers,
        memory=_parsed("memory", parse_size) // workers,
        jobs=math.ceil(own.jobs / workers),
        limits={name: rate / workers for name, rate in rates.items() if math.isfinite(rate)},
        compression=_parsed("compression", _compression),
        retry_for=_parsed("retry_for", parse_duration),
    )
    try:
        shared_budget(settings)
    except UsageError as error:
        raise UsageError(f"[blockhaul] in cinder.conf: {error}") from None
    return settings


def _parsed(name: str, parse: Callable[[str], _Value]) -> _Value:
    try:
        return parse(CONF.blockhaul[name])
    except UsageError as error:
        raise UsageError(f"[blockhaul] {name} in cinder.conf: {error}") from None


def _compression(text: str) -> Literal["auto", "off"] | int:
    levels: dict[str, Literal["auto", "off"] | int] = {"auto": "auto", "off": "off"}
    levels |= {str(level): level for level in range(-7, 20) if level}
    if text.lower() not in levels:
        raise UsageError(f"'{text}' is no level; write auto, off or a number from -7 to 19, but 0")
    return levels[text.lower()]


def _own_store() -> tuple[str, dict[str, str | None]]:
    own = CONF.blockhaul
    if not own.location.lower().startswith(("/", "s3://")):
        raise UsageError(
            "[blockhaul] location is neither s3://BUCKET/PREFIX nor an absolute path; give one of "
            "those, and an S3 server's address as s3_endpoint_url"
        )
    if bool(own.s3_access_key) != bool(own.s3_secret_key):
        raise UsageError("[blockhaul] has only one of s3_access_key and s3_secret_key; give both")
    return own.location, {
        "AWS_ENDPOINT_URL_S3": own.s3_endpoint_url,
        "AWS_ACCESS_KEY_ID": own.s3_access_key,
        "AWS_SECRET_ACCESS_KEY": own.s3_secret_key,
        "AWS_REGION": own.s3_region,
        "AWS_CA_BUNDLE": own.s3_ca_file,
    }


def _old_store() -> tuple[str, dict[str, str | None]]:
    from cinder import context
    from cinder.backup.drivers import nfs, s3  # noqa: F401 (they register their options)

    own = CONF.blockhaul
    if own.s3_endpoint_url or own.s3_access_key or own.s3_secret_key:
        raise UsageError("[blockhaul] has S3 settings and no location; add location = s3://BUCKET")
    if CONF.backup_s3_endpoint_url:
        return f"s3://{CONF.backup_s3_store_bucket}/blockhaul", {
            "AWS_ENDPOINT_URL_S3": CONF.backup_s3_endpoint_url,
            "AWS_ACCESS_KEY_ID": CONF.backup_s3_store_access_key,
            "AWS_SECRET_ACCESS_KEY": CONF.backup_s3_store_secret_key,
            "AWS_REGION": own.s3_region,
            "AWS_CA_BUNDLE": own.s3_ca_file or CONF.backup_s3_ca_cert_file,
            "http_proxy": CONF.backup_s3_http_proxy,
            "https_proxy": CONF.backup_s3_https_proxy,
        }
    if CONF.backup_share:
        mounted = nfs.NFSBackupDriver(context.get_admin_context()).backup_path
        return os.path.join(mounted, "blockhaul"), {}
    if CONF.get_location("backup_posix_path").location != cfg.Locations.opt_default:
        return os.path.join(CONF.backup_posix_path, "blockhaul"), {}
    raise UsageError(
        "cinder.conf names no store for backups; set [blockhaul] location to s3://BUCKET/PREFIX "
        "or a directory"
    )
