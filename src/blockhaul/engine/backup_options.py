"""What the user asks of a backup. It is checked here, before any source is touched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from blockhaul.engine.ageing import DEFAULT_AGEING
from blockhaul.engine.names import check_tags
from blockhaul.repository.compression import Compression, check_compression
from blockhaul.repository.config import check_block_size
from blockhaul.repository.snapshots import StoredSnapshot
from blockhaul.runtime.errors import UsageError
from blockhaul.trees.excludes import Excludes
from blockhaul.volumes.base import Extent
from blockhaul.volumes.locator import SourceLike, open_source
from blockhaul.volumes.source import Source


@dataclass(frozen=True)
class BackupOptions:
    name: str | None = None
    tags: Sequence[str] = ()
    parent: str | None = None
    changed: Sequence[Extent] | None = None
    rescan: bool = False
    compression: Compression = "auto"
    block_size: int | None = None
    pre_command: str | None = None
    post_command: str | None = None
    ageing: float = DEFAULT_AGEING
    checkpoint_every: float | None = None
    exclude: Sequence[str] = ()
    one_file_system: bool = False
    original: StoredSnapshot | None = None
    """Of which this is a copy. Its time and other details are kept, and its tracking is trusted."""
    base: StoredSnapshot | None = None
    """The parent, if the source is that very snapshot but for what is `written` in each volume."""
    written: Mapping[str, Sequence[Extent]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.tags, str):
            object.__setattr__(self, "tags", [self.tags])
        if isinstance(self.exclude, str):
            object.__setattr__(self, "exclude", [self.exclude])
        if self.exclude:
            Excludes(self.exclude)  # refuses a wrong one
        check_tags(self.tags)
        check_compression(self.compression)
        if self.block_size is not None:
            check_block_size(self.block_size)
        if not 0 <= self.ageing <= 1000:
            raise UsageError("--ageing must be from 0% to 1000% of what changed")
        if self.checkpoint_every is not None and not self.checkpoint_every >= 0:
            raise UsageError("--checkpoint-every must be 0 or more")
        if self.changed is not None and self.parent is None:
            raise UsageError("--changed needs --parent, the snapshot that the changes count from")
        for command in (self.pre_command, self.post_command):
            if command is not None and (not command.strip() or "\0" in command):
                raise UsageError("a pre-command or post-command is empty; give a shell command")

    @property
    def trusts_changes(self) -> bool:
        """Whether they come from our own maps, and not from a tracker that may have a bug."""
        return bool(self.base or self.original)

    def given_changes(self, name: str, old_name: str) -> Sequence[Extent] | None:
        """What the caller says of a volume, against the parent's member `old_name`."""
        return self.written.get(name, ()) if self.base and name == old_name else self.changed

    def recorded_origin(self, name: str, own: str) -> str:
        """A member that stands for one of another snapshot keeps that one's origin."""
        model = self.base or self.original
        members = model.record.members if model else ()
        return next((each.origin for each in members if each.name == name), "") or own

    def open(self, source: SourceLike) -> Source:
        return open_source(source, exclude=self.exclude, one_file_system=self.one_file_system)
