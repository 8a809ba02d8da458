"""The zstd level that a backup uses now."""

from blockhaul.repository.compression import Compression, Level, starting_level


class LevelChooser:
    def __init__(self, setting: Compression) -> None:
        self.current: Level = starting_level(setting)

    def note(
        self,
        *,
        plain_bytes: int,
        stored_bytes: int,
        compress_seconds: float,
        other_seconds: float,
        upload_wait: float,
        read_wait: float,
    ) -> None:
        """One worker's piece of work. The bytes are those given to the compressor, and its."""
