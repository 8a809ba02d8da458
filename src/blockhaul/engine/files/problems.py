"""What a backup of a tree could not save as it was."""

from dataclasses import dataclass

MAX_PROBLEMS = 1000  # that are named


@dataclass(frozen=True)
class FileProblem:
    """A path that was left out of a snapshot, or that changed while it was read."""

    member: str
    path: str
    cause: str
