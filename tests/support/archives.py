"""Unpacking the tests' own archives."""

import tarfile


def extract(path, directory):
    with tarfile.open(path) as archive:
        # Debian 12's Python has no filters, and later ones warn unless one is chosen.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(directory)
