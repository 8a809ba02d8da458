"""Seeded changes to an input. Most keep its syntax, or they would not pass the first check.

JSON, MessagePack, TOML and XML are taken apart by libraries, in which coverage is no guide.
"""

import copy
import re
from itertools import islice

import msgspec

LONGEST = 1 << 14
_WINDOW = 1024
_EDGES = (7, 8, 15, 16, 22, 24, 29, 31, 32, 40, 53, 62, 63, 64)
_NUMBERS = (0, 1, 2, 3, -1, -(1 << 63), *((1 << bits) - 1 for bits in _EDGES))
_NUMBERS += tuple(1 << bits for bits in _EDGES[:-1])
_WORDS = (
    *("", " ", ".", "..", "/", "a/../b", "-", "*", "[", "\\", "%", "%ff", "~", "\0", "\r\n", "é"),
    *("²", "٣", "ß", "\ufeff", "\U0010ffff", "nan", "inf", "-0", "1e999", "0.5", "true", "x" * 300),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "9" * 400, "9" * 5000),
)
_PIECES = (
    *(word.encode() for word in _WORDS),
    *(
        b"\xff",
        b"\xed\xa0\x80",
        b"\\ud800",
        b"\\u0000",
        b"\\n",
        b"~\\u0000",
        b"null",
        b"[]",
        b"{}",
        b'""',
    ),
    b"[" * 1200 + b"]" * 1200,
)
_OTHER_KINDS = (None, True, 0, 1.5, "", [], {}, [[]], [None], {"a": 1})
_TOKEN = re.compile(rb"[0-9]+|[A-Za-z_]+|\W")
_VALUE = re.compile(rb'(?<=[ =\[]")[^"\n]*(?=")|(?<=>)[^<\n]+(?=<)|[0-9]+')


def mutated(data, rng):
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        change = _change_bytes
        if rng.random() < 0.85:
            if codec := _codec_of(data):
                data = codec.encode(_changed_value(codec.decode(data), rng, codec))
                continue
            if data and b"\0" not in data[:64]:
                change = _change_text
        data = change(data, rng)
    return data[:LONGEST]


def _codec_of(data):
    for codec in msgspec.json, msgspec.msgpack:
        try:
            document = codec.decode(data)
            if isinstance(document, dict | list) and len(data) > 1 and _depth(document) < 20:
                return codec
        except (ValueError, TypeError, OverflowError, RecursionError):
            pass
    return None


def _keys(value):
    return list(value if isinstance(value, dict) else range(len(value)))


def _depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max((_depth(value[key]) for key in _keys(value)), default=0)


def _places(value):
    if isinstance(value, dict | list):
        for key in _keys(value):
            yield value, key
            yield from _places(value[key])


def _changed_value(document, rng, codec):
    places = list(_places([document]))
    holder, key = rng.choice(places[1:] or places)
    old, draw = holder[key], rng.random()
    if draw < 0.08:
        del holder[key]
    elif draw < 0.16 and isinstance(holder, list):
        holder.insert(rng.randrange(len(holder)), copy.deepcopy(old))
    elif draw < 0.16:
        holder[_like(key, rng)] = holder.pop(key)
    elif draw < 0.22:
        holder[key] = copy.deepcopy(rng.choice(_OTHER_KINDS))
    elif draw < 0.25 and codec is msgspec.json:
        holder["x" if isinstance(holder, dict) else key] = msgspec.Raw(_PIECES[-1])
    elif draw < 0.45:
        peers = [place[at] for place, at in places if type(place[at]) is type(old)]
        holder[key] = copy.deepcopy(rng.choice(peers))
    else:
        holder[key] = _like(old, rng)
    return document


def _like(old, rng):
    match old:
        case bool():
            return not old
        case int():
            near = min(max(old + rng.choice((-1, 1, old)), -(1 << 63)), (1 << 64) - 1)
            return near if rng.random() < 0.3 else rng.choice(_NUMBERS)
        case float():
            return rng.choice((0.0, -1.0, 1e-320, 1e18, 1e308, float("inf"), float("nan")))
        case str() if old and rng.random() < 0.5:
            return _change_text(old.encode(), rng).decode(errors="replace")
        case str():
            return rng.choice(_WORDS)
        case bytes():
            return rng.choice((_change_bytes(old, rng), bytes(len(old)), rng.choice(_PIECES)))
        case list() | dict():
            return type(old)()
    return rng.choice((0, "", "a", b"a"))


def _change_text(data, rng):
    first = rng.randrange(0, len(data), _WINDOW)
    tokens, values = (
        [found.span() for found in kind.finditer(data, first, first + _WINDOW)]
        for kind in (_TOKEN, _VALUE)
    )
    start, end = rng.choice(values if values and rng.random() < 0.7 else tokens)
    draw = rng.random()
    if draw < 0.15:
        lines = data.splitlines(keepends=True)
        lines[(at := rng.randrange(len(lines))) : at + 1] = rng.choice(([], [rng.choice(lines)]))
        return b"".join(lines)
    if draw < 0.3:
        new = data[slice(*rng.choice(rng.choice((tokens, values or tokens))))]
    elif draw < 0.4:
        new = data[max(0, start - 1) : end] * rng.choice((2, 40, 1500))
    elif draw < (0.8 if data[start:end].isdigit() else 0.5):
        new = b"%d" % rng.choice(_NUMBERS)
    else:
        new = rng.choice(_PIECES)
    return data[:start] + new + data[rng.choice((end, end, end, start)) :]


def _change_bytes(data, rng):
    busy = [found.start() for found in islice(re.finditer(rb"[^\0]", data), _WINDOW)] or [0]
    at = rng.choice(busy) if rng.random() < 0.8 else rng.randrange(len(data) + 1)
    at, draw = max(0, at + rng.randint(-4, 4)), rng.random()
    if draw < 0.4:
        width = rng.choice((1, 2, 4, 8))
        number = rng.choice(_NUMBERS) % (1 << 8 * width)
        return (
            data[:at] + number.to_bytes(width, rng.choice(("big", "little"))) + data[at + width :]
        )
    if draw < 0.8:
        return (
            data[:at] + bytes([rng.choice((rng.randrange(8), rng.randrange(256)))]) + data[at + 1 :]
        )
    if draw < 0.87:
        return data[:at]
    other = rng.randrange(len(data) + 1)
    return data[:at] + (data[other:] if draw < 0.94 else rng.choice(_PIECES) + data[at:])
