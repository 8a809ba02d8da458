"""Decodes S2, which is Snappy with larger blocks and a code that repeats the last distance.

Snappy's libraries refuse that code. The CRCs are skipped, since every content has a hash.
Malformed input raises ValueError or IndexError.
"""

_MAGIC = (b"S2sTwO", b"sNaPpY")
_COMPRESSED, _RAW, _FIRST_SKIPPABLE, _IDENTIFIER = 0, 1, 0x80, 0xFF
_CRC_SIZE = 4
_LARGEST_BLOCK = 4 << 20
_REPEAT_BASE = {5: 8, 6: 260, 7: 65540}


def decode_stream(data: bytes, limit: int) -> bytes:
    blocks, at = [], 0
    while at < len(data):
        kind, size = data[at], int.from_bytes(data[at + 1 : at + 4], "little")
        body = data[at + 4 : at + 4 + size]
        at += 4 + size
        if at > len(data):
            raise ValueError("the stream is cut short")
        if kind in (_COMPRESSED, _RAW):
            block = body[_CRC_SIZE:]
            blocks.append(block if kind == _RAW else decode_block(block))
            limit -= len(blocks[-1])
            if limit < 0:
                raise ValueError("it is larger than it should be")
        elif kind < _FIRST_SKIPPABLE or (kind == _IDENTIFIER and body not in _MAGIC):
            raise ValueError("it is not S2")
    return b"".join(blocks)


def decode_block(block: bytes) -> bytes:
    size, at = _read_size(block)
    out = bytearray()
    end, done, distance = len(block), 0, 0
    while at < end:
        tag = block[at]
        kind, code = tag & 3, tag >> 2
        if kind == 0:  # literal bytes
            at += 1
            if code >= 60:
                width = code - 59
                code = int.from_bytes(block[at : at + width], "little")
                at += width
            length = code + 1
            out += block[at : at + length]
            at += length
            done += length
            continue
        if kind == 1:
            near = code >> 3 << 8 | block[at + 1]
            at += 2
            code &= 7
            length = code + 4
            if near:
                distance = near
            elif code > 4:
                width = code - 4
                length = _REPEAT_BASE[code] + int.from_bytes(block[at : at + width], "little")
                at += width
        elif kind == 2:
            length, distance = code + 1, block[at + 1] | block[at + 2] << 8
            at += 3
        else:
            length, distance = code + 1, int.from_bytes(block[at + 1 : at + 5], "little")
            at += 5
        start = done - distance
        done += length
        if start < 0 or not distance or done > size:
            raise ValueError("a copy reaches outside its block")
        if length <= distance:
            out += out[start : start + length]
        else:  # the copy overlaps what it writes
            out += (out[start:] * (length // distance + 1))[:length]
    if at != end or done != size:
        raise ValueError("a block has the wrong size")
    return bytes(out)


def _read_size(block: bytes) -> tuple[int, int]:
    size = 0
    for at, byte in enumerate(block[:5]):
        size |= (byte & 0x7F) << 7 * at
        if byte < 0x80 and size <= _LARGEST_BLOCK:
            return size, at + 1
    raise ValueError("a block is too large")
