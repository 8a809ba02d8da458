"""The record of what is promised: its text, and what breaks it.

A *surface* maps a heading to its entries. `X takes` lists what users give to X, and `X gives` what
they get. An entry is `name: type|type = default`, with `?` after a name that may be left out.
"""

import re
from typing import NamedTuple

_WIDTH = 100
_HEAD = "# Only `python -m tests.compatibility` adds to this. See record.py for how to read it.\n"
_ENTRY = re.compile(r"(.+?)(\?)?(?:: (.+?))?(?: = (.*))?")


class Entry(NamedTuple):
    types: frozenset[str] = frozenset()
    optional: bool = False
    default: str | None = None

    def text(self, name):
        types = f": {'|'.join(sorted(self.types))}" * bool(self.types)
        return name + "?" * self.optional + types + f" = {self.default}" * bool(self.default)


def entry(*types, optional=False, default=None):
    return Entry(frozenset(types), optional, default)


def to_text(surface):
    """A heading whose entries repeat an earlier one's only names that."""
    lines, first = [], {}
    for heading, entries in surface.items():
        texts = [each.text(name) for name, each in entries.items()]
        earlier = first.setdefault(frozenset(texts), heading)
        if earlier != heading and len(texts) > 3:
            lines.append(f"{heading} as {earlier}")
            continue
        lines.append(f"{heading}:")
        for text in texts:
            if len(lines[-1]) + len(text) + 2 > _WIDTH:
                lines.append("   ")
            lines[-1] += f" {text};"
    return _HEAD + "".join(f"{line}\n" for line in lines)


def from_text(text):
    surface = {}
    for line in text.removeprefix(_HEAD).replace("\n    ", " ").splitlines():
        heading, rest = re.fullmatch(r"(.+? (?:takes|gives))(:.*| as .+)", line).groups()
        if rest.startswith(" as "):
            surface[heading] = dict(surface[rest.removeprefix(" as ")])
        else:
            surface[heading] = dict(_parsed(each.strip()) for each in rest[1:].split(";")[:-1])
    return surface


def _parsed(text):
    name, optional, types, default = _ENTRY.fullmatch(text).groups()
    alternatives, depth = [""], 0
    for letter in types or "":
        depth += (letter == "[") - (letter == "]")
        if letter == "|" and not depth:
            alternatives.append("")
        else:
            alternatives[-1] += letter
    return name, entry(*filter(None, alternatives), optional=bool(optional), default=default)


def breaks(promised, present):
    """What could stop a program that was written against `promised`."""
    for heading, old in promised.items():
        if (new := present.get(heading)) is None:
            yield f"{heading}: all is gone"
            continue
        is_input = heading.endswith(" takes")
        for name, was in old.items():
            if (now := new.get(name)) is None:
                yield f"{heading}: {was.text(name)} is gone"
            elif not (_still_takes if is_input else _still_gives)(was, now):
                yield f"{heading}: {was.text(name)} has become {now.text(name)}"
        for name, now in new.items():
            if is_input and name not in old and not now.optional:
                yield f"{heading}: {now.text(name)} is new, and required"


def _still_takes(was, now):
    return (
        was.types <= now.types
        and was.optional <= now.optional
        and was.default in (None, now.default)
    )


def _still_gives(was, now):
    """A set of words may grow, and no other type may."""
    words = {each for each in was.types if each.startswith("'")}
    added = {each for each in now.types - was.types if not (words and each.startswith("'"))}
    return (
        words <= now.types
        and not added
        and now.optional <= was.optional
        and was.default == now.default
    )


def additions(promised, present):
    for heading, new in present.items():
        if heading not in promised:
            yield heading
            continue
        old = promised[heading]
        yield from (f"{heading}: {now.text(n)}" for n, now in new.items() if old.get(n) != now)
