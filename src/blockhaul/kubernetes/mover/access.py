"""From the Secrets that are mounted in the pod to an open repository, and to a Ceph client.

The engine takes its S3 settings from the environment, so that is set here.
"""

import contextlib
import os
import re
from pathlib import Path

from blockhaul import api
from blockhaul.kubernetes import orders

_S3_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_MONITORS = re.compile(r"[\w.:/\[\], -]+", re.ASCII)
_CEPH_WORD = re.compile(r"[\w.+/=-]+", re.ASCII)


def open_repository(
    location: orders.Location, observer: api.Observer, *, create: bool = False
) -> api.Repository:
    if not location.url.lower().startswith("s3://"):
        raise api.UsageError("a pod's own disk does not last; give the repository an s3:// URL")
    directory = Path(orders.SECRET_DIRECTORY)
    _configure_s3(location, directory)
    try:
        return api.Repository.open(location.url, _secret(directory, observer), observer=observer)
    except api.NoRepositoryError:
        if not create:
            raise
    secret = _secret(directory, observer, creating=True)
    with contextlib.suppress(api.RepositoryExistsError):  # another mover was first
        return api.Repository.create(location.url, secret, observer=observer)
    return api.Repository.open(location.url, secret, observer=observer)


def _configure_s3(location: orders.Location, directory: Path) -> None:
    keys = {name: _word(directory / name) for name in (*_S3_KEYS, "AWS_SESSION_TOKEN")}
    if missing := [name for name in _S3_KEYS if not keys[name]]:
        raise api.UsageError(
            f"the repository's Secret is missing, or has no {missing[0]}; see `kubectl get secret`"
        )
    authority = directory / "ca.crt"
    settings = {
        **keys,
        "AWS_ENDPOINT_URL": location.endpoint,
        "AWS_REGION": location.region,
        "AWS_CA_BUNDLE": str(authority) if authority.exists() else None,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    if any("\0" in (value or "") for value in settings.values()):
        raise api.UsageError("the repository's endpoint or region holds a NUL; correct it")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update({name: value for name, value in settings.items() if value})


def _secret(directory: Path, observer: api.Observer, *, creating: bool = False) -> api.Secret:
    given = [name for name in ("password", "key") if (directory / name).exists()]
    if len(given) != 1:
        raise api.UsageError("the repository's Secret needs either `password` or `key`; give one")
    if given == ["key"]:
        return api.KeyFile(directory / "key")
    return api.password_from_file(directory / "password", creating=creating, warn=observer.warning)


def configure_ceph() -> tuple[str, str, str]:
    """Returns the file that it wrote, the user, and the RADOS namespace of the driver's images."""
    directory, scratch = Path(orders.CEPH_DIRECTORY), Path(orders.SCRATCH_DIRECTORY)
    monitors = ",".join(filter(None, map(str.strip, _lines(directory / "monitors"))))
    user, key = _word(directory / "userID").removeprefix("client."), _word(directory / "userKey")
    if not (_MONITORS.fullmatch(monitors) and all(map(_CEPH_WORD.fullmatch, (user, key)))):
        raise api.UsageError("the Ceph Secret needs valid `monitors`, `userID` and `userKey`")
    conf = scratch / "ceph.conf"
    conf.touch(0o600)
    conf.write_text(f"[global]\nmon_host = {monitors}\nkey = {key}\nkeyring = {os.devnull}\n")
    return str(conf), user, _word(directory / "radosNamespace")


def _lines(path: Path) -> list[str]:
    try:
        return [line.decode("utf-8-sig") for line in path.read_bytes().splitlines()]
    except FileNotFoundError:
        return []
    except (OSError, UnicodeDecodeError):
        raise api.UsageError(
            f"`{path.name}` in the Secret cannot be read as UTF-8 text; store it as that"
        ) from None


def _word(path: Path) -> str:
    """`kubectl create secret --from-file` keeps the end of the line."""
    word = "\n".join(_lines(path)).strip()
    if not (word.isascii() and word.isprintable()):
        raise api.UsageError(f"`{path.name}` in the Secret is not one line of ASCII; correct it")
    return word
