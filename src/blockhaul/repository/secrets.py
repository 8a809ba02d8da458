"""What unlocks a key: a password or a key file. Neither shows in a repr or a message."""

import codecs
import os
import unicodedata
from pathlib import Path
from typing import Self

from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.newfile import NewFile
from blockhaul.runtime.text import path_text

MAX_SECRET_SIZE = 65536
_MIN_KEY_FILE_SIZE = 32


class Password:
    def __init__(self, text: str) -> None:
        if not text:
            raise UsageError("the password is empty; give one, or use a key file")
        self.typed = text
        # The same accented letter is typed as one code point on Linux and as two on macOS.
        self.material = unicodedata.normalize("NFC", text).encode(errors="surrogateescape")
        if len(self.material) > MAX_SECRET_SIZE:
            raise UsageError(f"a password may have at most {MAX_SECRET_SIZE} bytes")


class KeyFile:
    """A file of random content. Unlike a password it is not stretched, so it opens at once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            with open(path, "rb") as file:
                content = file.read(MAX_SECRET_SIZE + 1)
        except OSError as error:
            raise UsageError(
                f"cannot read the key file {path_text(path)}: {error.strerror}; check the path"
            ) from error
        self.material = content.removeprefix(codecs.BOM_UTF8).strip()
        # A few of 32 random bytes may happen to be white space.
        if not _MIN_KEY_FILE_SIZE <= len(content) <= MAX_SECRET_SIZE or len(self.material) < 24:
            raise UsageError(
                f"{path_text(path)} is no key file, which has {_MIN_KEY_FILE_SIZE} to "
                f"{MAX_SECRET_SIZE} random bytes; if it holds a password, use --password-file"
            )

    @classmethod
    def generate(cls, path: str | os.PathLike[str]) -> Self:
        """Write a new key file, readable by its owner alone. One that exists is kept."""
        try:
            with NewFile(Path(path), 0o600) as new:
                new.file.write(os.urandom(32).hex().encode() + b"\n", 0)
                new.publish(replace=False)
        except FileExistsError:
            pass
        except OSError as error:
            raise UsageError(
                f"cannot write the key file {path_text(path)}: {error.strerror}; check the path"
            ) from error
        return cls(path)


Secret = Password | KeyFile
