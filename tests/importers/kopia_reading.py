"""Reads whole files and trees out of an Archive."""

import stat


def fail(error):
    raise error


def only_root(archive):
    (snapshot,) = archive.snapshots(fail)
    return archive.root(snapshot)


def read_file(archive, node):
    pieces = list(archive.pieces(node))
    data = b""
    for piece, part in zip(pieces, archive.read(pieces), strict=True):
        assert (piece.offset, piece.length) == (len(data), len(part))
        data += part
    assert len(data) == node.size
    return data


def walk(archive, directory, prefix=""):
    for node in archive.children(directory):
        path = prefix + node.name.decode()
        yield path, node
        if stat.S_ISDIR(node.mode):
            yield from walk(archive, node, path + "/")
