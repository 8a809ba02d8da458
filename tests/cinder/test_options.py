"""cinder.conf, as Cinder's own oslo.config reads it."""

import json
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cinder-options")]

READER = """
import json, sys
import msgspec
from oslo_utils import netutils
netutils.get_my_ipv4 = lambda: "127.0.0.1"
from cinder import objects
objects.register_all()
from cinder.common.config import CONF
from oslo_config import cfg
from blockhaul.cinder.options import read_settings
from blockhaul.runtime.errors import UsageError
CONF.register_opt(cfg.IntOpt("backup_workers", default=1))
def read(path):
    CONF(["--config-file", path], "cinder")
    try:
        return msgspec.to_builtins(read_settings())
    except UsageError as error:
        return str(error)
print(json.dumps([read(path) for path in sys.argv[1:]]))
"""
DIRECTORY = "[blockhaul]\nlocation = /srv/backups\n"
OLD_S3 = "[DEFAULT]\nbackup_s3_endpoint_url = http://127.0.0.1:1\nbackup_s3_store_access_key = a\n"
CASES = {
    "nothing": ("", "names no store"),
    "posix": ("[DEFAULT]\nbackup_posix_path = /mnt/b\n", {"location": "/mnt/b/blockhaul"}),
    "old s3": (OLD_S3, {"location": "s3://volumebackups/blockhaul", "may_generate_key": True}),
    "no old keys for another server": (
        OLD_S3 + "[blockhaul]\nlocation = s3://new\nkey_file = /k\n",
        {"environment": {}, "may_generate_key": False},
    ),
    "workers share": (
        f"[DEFAULT]\nbackup_workers = 2\n{DIRECTORY}cpus = 3\nlimit_upload = 2MiB/s\n",
        {"cpus": 1.5, "memory": 1 << 30, "jobs": 5, "limits": {"upload": 1 << 20}},
    ),
    "crlf": (f"{DIRECTORY}compression = OFF\n".replace("\n", "\r\n"), {"compression": "off"}),
    "relative": ("[blockhaul]\nlocation = backups\n", "absolute path"),
    "keys alone": ("[blockhaul]\ns3_access_key = a\n", "no location"),
    "half the keys": (DIRECTORY + "s3_access_key = a\n", "give both"),
    "two secrets": (DIRECTORY + "password = p\nkey_file = /k\n", "give one"),
    "size": (DIRECTORY + "memory = lots\n", "[blockhaul] memory in cinder.conf: 'lots'"),
    "little": (DIRECTORY + "memory = 256M\n", "lower jobs"),
    "rate": (DIRECTORY + "limit_read = 100\n", "limit_read in cinder.conf: '100' is unclear"),
    "level": (DIRECTORY + "compression = zlib\n", "'zlib' is no level"),
}


@pytest.fixture(scope="module")
def outcomes(cinder_python, tmp_path_factory):
    paths = [Path(tmp_path_factory.mktemp("conf"), "cinder.conf") for _ in CASES]
    for path, (text, _) in zip(paths, CASES.values(), strict=True):
        path.write_bytes(text.encode())
    output = subprocess.check_output([cinder_python, "-W", "ignore", "-c", READER, *paths])
    return dict(zip(CASES, json.loads(output), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_a_configuration_is_understood_or_refused_with_its_cause(outcomes, case):
    expected, found = CASES[case][1], outcomes[case]
    if isinstance(expected, str):
        assert expected in found
    else:
        assert {name: found[name] for name in expected} == expected
