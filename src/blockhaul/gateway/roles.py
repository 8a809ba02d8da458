"""What a tenant may do to a key. Every route asks here before it touches the store.

In a repository, to forget, to retire a key and to declare a pack outdated are all puts of new
names. So it is not enough to deny deletes: append-only may put just the names that a backup, a
copy or a verify writes, spelled exactly as docs/format.md has them.
"""

import re
from typing import Literal

from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.targets import fault_of
from blockhaul.gateway.tenants import Tenant

_ID = "[0-9a-f]{32}"
_NUMBER = "(?:0|[1-9][0-9]{0,9})"
_APPENDABLE = re.compile(
    "|".join(
        [
            # Another generation, or the same one in another directory, would outdate a pack.
            r"(?:data|meta)/(?P<shard>[0-9a-f]{2})/(?P=shard)[0-9a-f]{62}\.0",
            rf"snapshots/{_ID}/[0-7][0-9a-f]{{15}}-{_NUMBER}-{_ID}",
            rf"leases/{_NUMBER}/{_ID}(?:\.{_NUMBER})?",
            rf"index/{_NUMBER}/{_ID}-{_NUMBER}",
            rf"copies/{_ID}",
            rf"checks/damage/{_ID}",
            r"checks/proofs/[0-9]{10}",
            r"probes/[0-9a-z][0-9a-z.-]{0,63}",
        ]
    )
)


def authorize(tenant: Tenant, action: Literal["get", "put", "delete"], key: str) -> None:
    if fault := fault_of(key):
        raise S3Error("InvalidArgument", f"the key {fault}")
    authorize_prefix(tenant, key)
    if action == "get" or tenant.role == "maintain":
        return
    if action == "delete" or tenant.role == "read":
        raise S3Error("AccessDenied", f"the role {tenant.role} may not {action}")
    if not _APPENDABLE.fullmatch(key, len(tenant.prefix)):
        raise S3Error(
            "AccessDenied",
            f"the role append-only may only add backups to the repository at /{tenant.prefix}",
        )


def authorize_prefix(tenant: Tenant, prefix: str) -> None:
    if not prefix.startswith(tenant.prefix):
        raise S3Error("AccessDenied", f"these credentials reach only keys under {tenant.prefix}")


def may_overwrite(tenant: Tenant) -> bool:
    return tenant.role == "maintain"
