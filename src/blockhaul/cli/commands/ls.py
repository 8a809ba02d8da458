"""`blockhaul ls`."""

import stat
import time
from argparse import Namespace

from blockhaul.api import File
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import Document, fields_of
from blockhaul.cli.output import print_json, print_lines
from blockhaul.cli.statuses import DONE


def ls(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        files = repository.files(
            arguments.snapshot,
            arguments.path or "",
            member=arguments.member,
            recursive=arguments.recursive,
        )
        if arguments.json:
            print_json([_document(file) for file in files])
            return DONE
        lines = []
        try:
            for file in files:
                lines.append(_long_line(file) if arguments.long else _name(file))
                if len(lines) == 1000:
                    batch, lines = lines, []
                    print_lines(*batch)
        finally:  # what was read before a failure is still of use
            print_lines(*lines)
    return DONE


def _document(file: File) -> Document:
    return fields_of(file, "kind uid gid size mtime_ns") | {
        "path": _text(file.path),
        "mode": stat.S_IMODE(file.mode),
        "target": file.target and _text(file.target),
        "xattrs": [_text(name) for name in file.xattrs],
    }


def _name(file: File) -> str:
    return (_text(file.path) or ".") + "/" * (file.kind == "directory")


def _long_line(file: File) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(file.mtime_ns // 10**9))
    link = f" -> {_text(file.target)}" if file.target else ""
    numbers = f"{file.uid:5} {file.gid:5} {file.size:12}"
    return f"{stat.filemode(file.mode)} {numbers} {when} {_name(file)}{link}"


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
