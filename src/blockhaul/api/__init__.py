"""What `import blockhaul` offers, but for the parts that it loads on demand.

The other modules here are internal. They are all that the command line and the services see of
the engine.
"""

from blockhaul.api.importing import OldRepository
from blockhaul.api.passwords import password_from_command, password_from_file
from blockhaul.api.repository import Repository, find_repositories
from blockhaul.engine.backup import BackupResult
from blockhaul.engine.catalog import Member, Snapshot
from blockhaul.engine.copy import Copied, CopyResult
from blockhaul.engine.diff import Diff, MemberDiff
from blockhaul.engine.each import Outcome
from blockhaul.engine.files.browse import File
from blockhaul.engine.files.changes import PathDiff
from blockhaul.engine.files.problems import FileProblem
from blockhaul.engine.forget import Marked
from blockhaul.engine.keys import Key
from blockhaul.engine.policy import Decision, ForgetResult
from blockhaul.engine.prune import Deferred, PruneResult, RunningBackup
from blockhaul.engine.repair import Rebuilt, RepairResult
from blockhaul.engine.restore import RestoreResult
from blockhaul.engine.rules import Keep
from blockhaul.engine.stats import Stats
from blockhaul.engine.thaw import NotThawedError, Thaw, Thawing
from blockhaul.engine.verify import Affected, VerifyResult
from blockhaul.importers.base import UnsupportedError
from blockhaul.importers.results import (
    Imported,
    ImportResult,
    OldListing,
    OldRestoreResult,
    OldSnapshot,
)
from blockhaul.repository.proofs import Verified
from blockhaul.repository.secrets import KeyFile, Password, Secret
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.cancellation import Cancellation
from blockhaul.runtime.errors import (
    BlockhaulError,
    BusyError,
    CancelledError,
    DamageError,
    NewerFormatError,
    NoRepositoryError,
    NoSnapshotError,
    PostCommandError,
    RepositoryExistsError,
    StoreError,
    TargetExistsError,
    UsageError,
    VolumeError,
    WriteOnlyError,
    WrongSecretError,
)
from blockhaul.runtime.job import Observer, Progress, Requests
from blockhaul.runtime.limits import Limits
from blockhaul.runtime.meter import Meter
from blockhaul.runtime.rdma_use import RdmaUse
from blockhaul.stores.rdma import Rdma
from blockhaul.stores.retrying import RetryPolicy
from blockhaul.stores.s3_access import S3Access
from blockhaul.volumes.base import Extent, Volume, WritableVolume
from blockhaul.volumes.locator import find_sources, open_source
from blockhaul.volumes.source import (
    Capture,
    CapturedVolume,
    Request,
    Source,
    UntrackedError,
)
from blockhaul.volumes.tree_sources import CommandSource, DirectorySource, StreamSource

__all__ = [
    "Affected",
    "BackupResult",
    "BlockhaulError",
    "Budget",
    "BusyError",
    "Cancellation",
    "CancelledError",
    "Capture",
    "CapturedVolume",
    "CommandSource",
    "Copied",
    "CopyResult",
    "DamageError",
    "Decision",
    "Deferred",
    "Diff",
    "DirectorySource",
    "Extent",
    "File",
    "FileProblem",
    "ForgetResult",
    "ImportResult",
    "Imported",
    "Keep",
    "Key",
    "KeyFile",
    "Limits",
    "Marked",
    "Member",
    "MemberDiff",
    "Meter",
    "NewerFormatError",
    "NoRepositoryError",
    "NoSnapshotError",
    "NotThawedError",
    "Observer",
    "OldListing",
    "OldRepository",
    "OldRestoreResult",
    "OldSnapshot",
    "Outcome",
    "Password",
    "PathDiff",
    "PostCommandError",
    "Progress",
    "PruneResult",
    "Rdma",
    "RdmaUse",
    "Rebuilt",
    "RepairResult",
    "Repository",
    "RepositoryExistsError",
    "Request",
    "Requests",
    "RestoreResult",
    "RetryPolicy",
    "RunningBackup",
    "S3Access",
    "Secret",
    "Snapshot",
    "Source",
    "Stats",
    "StoreError",
    "StreamSource",
    "TargetExistsError",
    "Thaw",
    "Thawing",
    "UnsupportedError",
    "UntrackedError",
    "UsageError",
    "Verified",
    "VerifyResult",
    "Volume",
    "VolumeError",
    "WritableVolume",
    "WriteOnlyError",
    "WrongSecretError",
    "find_repositories",
    "find_sources",
    "open_source",
    "password_from_command",
    "password_from_file",
]
