"""`blockhaul diff`."""

from argparse import Namespace
from collections import Counter
from dataclasses import asdict

from blockhaul.api import Diff, MemberDiff
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import Document, extents_document, fields_of
from blockhaul.cli.output import print_json, print_lines
from blockhaul.cli.reports import extent_lines
from blockhaul.cli.statuses import DONE
from blockhaul.runtime.units import counted, size_text

_SIGNS = {"added": "+", "removed": "-", "modified": "M", "metadata": "m"}


def diff(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        result = repository.diff(arguments.old, arguments.new, member=arguments.member)
    if arguments.json:
        print_json(_diff_document(result))
    else:
        _print_diff(result)
    return DONE


def _diff_document(diff: Diff) -> Document:
    fields = "name change old_size new_size bytes_changed exact old_kind new_kind"
    members = [
        fields_of(m, fields)
        | {"extents": extents_document(m.extents), "paths": list(map(asdict, m.paths))}
        for m in diff.members
    ]
    return {"old": diff.old.id, "new": diff.new.id, "members": members}


def _print_diff(diff: Diff) -> None:
    for member in diff.members:
        line = f"{member.name}: {member.change}"
        if member.change == "changed" and member.old_kind != member.new_kind:
            print_lines(f"{line} from a {member.old_kind} to a {member.new_kind}")
            continue
        if member.paths:
            _print_paths(line, member)
            continue
        if member.change != "same":
            line += (
                f", {size_text(member.bytes_changed)} in {counted(len(member.extents), 'extent')}"
            )
        if member.change == "changed" and member.old_size != member.new_size:
            line += f"; the size went from {member.old_size} to {member.new_size} bytes"
        if not member.exact:
            line += "; the block sizes differ, so all that holds data is counted"
        print_lines(line, *extent_lines(member.extents))


def _print_paths(heading: str, member: MemberDiff) -> None:
    counts = Counter[str](each.change for each in member.paths)
    words = {"metadata": "with other metadata only"}
    summary = ", ".join(f"{counts[c]:,} {words.get(c, c)}" for c in _SIGNS if counts[c])
    lines = (f"  {_SIGNS[each.change]} {each.path}" for each in member.paths)
    print_lines(f"{heading}; paths: {summary}", *lines)
