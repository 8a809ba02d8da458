"""The files that users write."""

import contextlib
import io

from blockhaul import KeyFile, UsageError, password_from_file
from blockhaul.cli.admin.files import read_tables, toml_lines
from blockhaul.cli.changed import MAX_FILE_SIZE, read_changed
from blockhaul.cli.commands.backup import _lines_of
from blockhaul.cli.profile_file import read_profile
from blockhaul.engine.prices import BUILT_IN, read_prices
from blockhaul.engine.tracking import check_changes
from blockhaul.export.nvme.layout import read_layout
from blockhaul.fleet.hub.plans import Plan
from blockhaul.fleet.policy import Policy
from blockhaul.fleet.records import NewJob
from blockhaul.fleet.spoke.settings import read_spoke_file
from blockhaul.gateway.tenants import read_tenants
from blockhaul.runtime.buffers import MIB
from blockhaul.trees.excludes import Excludes
from tests.fuzz.registry import saved, scratch, target
from tests.fuzz.targets.words import numbers_only

PROFILES = """[defaults]
repository = "s3://backups/site-a"
key-file = "repository.key"
keep = { daily = 7, within = "26h" }
s3 = { endpoint = "http://127.0.0.1:1" }

[profiles.nightly]
each = ["libvirt:*", "qcow2:~/vms/*"]
exclude = ["*.tmp"]
tags = "a"
jobs = 2
cpus = 0.5
memory = "1G"
compression = 3
limit-upload = "200Mbit/s"
one-file-system = true
prune = { grace = "3d", max-unused = "5%" }
"""
TENANTS = """[tenants.site-a]
access-key = "site-a"
secret-key = "0123456789abcdef"
prefix = "site-a/"
role = "append-only"
quota = "10T"
rate = "1Gbit/s"

[tenants.b]
access-key = "b"
secret-key-file = "secret"
prefix = ""
role = "read"
"""
SPOKE = """hub = "https://hub.example.com:8420"
ca-file = "hub-ca.pem"
state = "state"
labels = { region = "eu" }
jobs = 2
cpus = 1.5
memory = "1G"
limit-upload = "200Mbit/s"
limit-iops = 500
metrics-listen = "127.0.0.1:9877"
commands = { freeze = "true" }

[repositories.main]
location = "s3://backups/site-a"
key-file = "~/repository.key"
retry-for = "5m"
s3 = { region = "eu-west-1" }

[[sources]]
match = "images/*/disk-[0-9]"
exclude = ["*.tmp"]

[[targets]]
match = "rbd:restored/*"
"""
POLICY = """[[policy]]
name = "nightly"
repository = "main"
schedule = "0 1 * * *"
time-zone = "Europe/Berlin"
jitter = "2h"
window = "22:00-06:00"
objective = "26h"
select = { spoke-labels = { region = "eu" }, sources = ["rbd:vms/*"] }
keep = { daily = 14, within = "1w" }
limits = { upload = "200Mbit/s", cpus = 0.5, memory = "1G" }
copy = { to = "offsite" }
verify = { schedule = "@weekly", read-data = "1/7" }
"""
JOBS = """[[job]]
kind = "restore"
volume = "site-a:rbd:vms/db"
paths = ["/etc"]
overwrite = true
"""
SUBSYSTEMS = """[[subsystems]]
nqn = "nqn.2026-01.com.example:recovery"
hosts = ["nqn.2014-08.com.example:nvme:esx1"]

[[subsystems.namespaces]]
source = "db@2026-03-01"
overlay = "~/overlay"
writable = true
nsid = 2
block-size = 4096
uuid = "6f0b7c52-3d0e-4b8a-9a57-1c2e8d5b40f1"
"""
EXCLUDES = "# caches\n*.tmp\n/var/**/cache/\n!keep[[:digit:]a-f].tmp\na\\ b?\n"
CHANGED = '[{"offset": 0, "length": 4096, "exists": "true"}, {"offset": 65536, "length": 1}]'


@target(PROFILES, rounds=20)
def profiles(data):
    with contextlib.redirect_stderr(io.StringIO()):
        read_profile(str(saved(data)), "nightly")


@target(TENANTS, rounds=20, memory=24 * MIB)  # the file may have 16 MiB
def tenants(data):
    def only_ours(path):
        if path.parent != scratch():
            raise UsageError("the input names a file elsewhere")

    saved(b"fedcba9876543210\n", "secret")
    read_tenants(saved(data), only_ours)


@target(SPOKE, rounds=20)
def spoke_file(data):
    with numbers_only():
        settings = read_spoke_file(str(saved(data)))
    for rule in *settings.sources, *settings.targets:
        rule.pattern.fits(rule.pattern.text.replace("*", "a"))


@target(POLICY, slow=True, rounds=100, memory=16 * MIB)
def policies(data):
    for policy in read_tables(str(saved(data)), "policy", Policy):
        text = "\n".join(toml_lines("policy", policy))
        assert read_tables(str(saved(text.encode())), "policy", Policy) == [policy]
        Plan(policy).check()


@target(JOBS)
def jobs(data):
    read_tables(str(saved(data)), "job", NewJob)


@target(SUBSYSTEMS)
def subsystems(data):
    read_layout(str(saved(data)))


@target(lambda: [BUILT_IN.read_bytes()], slow=True)
def prices(data):
    table = read_prices(saved(data))
    for name, each in table.classes.items():
        assert each.month(each.billed_size(MIB)) >= 0
        table.thawing(name, "bulk", 1, MIB, 1)


@target(EXCLUDES, slow=True)
def excludes(data):
    rules = Excludes(_lines_of(str(saved(data))))
    for path in b"var/a/b/cache", b"keep1.tmp", b"a" * 200 + b"/\xff" * 30:
        rules.has(path, is_directory=True)


@target(CHANGED, memory=MAX_FILE_SIZE + MIB)  # reserved, and touched only as far as the file goes
def changed_ranges(data):
    assert all(min(extent) >= 0 for extent in check_changes(read_changed(str(saved(data)))))


@target("pässword\r\nsecond line\n", "\ufeffword")
def password_file(data):
    assert b"\n" not in password_from_file(str(saved(data)), warn=lambda message: None).material


@target("0123456789abcdef" * 4 + "\n")
def key_file(data):
    material = KeyFile(saved(data)).material
    assert (
        KeyFile(saved(material + b"\r\n" * 4)).material
        == material.removeprefix(b"\xef\xbb\xbf").strip()
    )
