"""Every error that blockhaul raises on purpose. A message names the cause and the next step."""


class BlockhaulError(Exception):
    """The job failed."""


class UsageError(BlockhaulError):
    """An argument or an input file is wrong. Nothing was changed."""


class NoRepositoryError(BlockhaulError):
    """There is no repository, or no bucket, at the location."""


class RepositoryExistsError(BlockhaulError):
    """There is a repository at the location already."""


class WrongSecretError(BlockhaulError):
    """The password or key file opens none of the repository's keys."""


class WriteOnlyError(BlockhaulError):
    """The job needs a key that can read data."""


class NewerFormatError(BlockhaulError):
    """The repository needs a newer blockhaul."""


class NoSnapshotError(BlockhaulError):
    """No snapshot, or more than one, fits the description."""


class DamageError(BlockhaulError):
    """The store answered, and an object is missing or is not what was written."""

    pack: bytes | None = None
    """The id of the pack, if the damage lies in one."""


class VolumeError(BlockhaulError):
    """A source or a target cannot be opened, read or written."""


class TargetExistsError(VolumeError):
    """The target holds something, and the restore may not overwrite it. Nothing was changed."""


class AtomicLimitError(VolumeError):
    """The volume cannot compare and write that range in one step. Nothing was changed."""


class BusyError(BlockhaulError):
    """Another run is backing this source up to this repository. Nothing was touched."""


class PostCommandError(BlockhaulError):
    """The snapshot is saved, and the command that was to run after its instant failed."""


class CancelledError(BlockhaulError):
    """The job was told to stop."""


class StoreError(BlockhaulError):
    """The store refused a request or could not be asked. This says nothing about the data."""


class ObjectMissingError(StoreError):
    """The store answered that there is no such object."""


class ObjectExistsError(StoreError):
    """A put-if-absent found an object, which may be the caller's own from an earlier attempt."""


class StoreFullError(StoreError):
    """The store has no space or quota left for a put."""


class DeniedError(StoreError):
    """The credentials may not do this, or the object is locked."""


class TransientStoreError(StoreError):
    """The same request may work later."""


class ThrottledError(TransientStoreError):
    """The store asked for fewer requests."""


class UnreachableError(TransientStoreError):
    """No connection to the store could be made."""
