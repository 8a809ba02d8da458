"""Backups in Cinder's layouts, for the cases that the samples from real Cinder lack."""

import bz2
import hashlib
import json
import zlib

import zstandard

COMPRESSORS = {
    "none": bytes,
    "zlib": zlib.compress,
    "gzip": zlib.compress,
    "bz2": bz2.compress,
    "bzip2": bz2.compress,
    "zstd": zstandard.compress,
}


def write_backup(store, number, runs, *, parent=None, compression="zlib", s3=False, **fields):
    """`runs` maps offsets to bytes. Returns the prefix of the backup's objects."""
    backup = f"id{number}"
    if s3:
        directory, prefix = "", f"volume_v/20240101000000/az_nova_backup_{backup}"
    else:
        directory, prefix = f"aa/bb/{backup}/", f"volume_v_20240101000000_backup_{backup}"
    objects = []
    for count, (offset, data) in enumerate(runs.items(), 1):
        name = f"{prefix}-{count:05}"
        store.put(directory + name, COMPRESSORS[compression](data))
        facts = {"offset": offset, "length": len(data), "compression": compression}
        objects.append({name: facts | {"md5": hashlib.md5(data).hexdigest()}})
    metadata = {
        "version": "1.0.0",
        "backup_id": backup,
        "volume_id": "v",
        "parent_id": None if parent is None else f"id{parent}",
        "created_at": f"2024-01-01 00:00:{number:02}",
        "objects": objects,
    }
    store.put(f"{directory}{prefix}_metadata", json.dumps(metadata | fields).encode())
    return directory + prefix


def edit_first_chunk(store, prefix, *, name=None, **facts):
    metadata = json.loads(store.get(f"{prefix}_metadata"))
    [(old_name, old)] = metadata["objects"][0].items()
    metadata["objects"][0] = {name or old_name: old | facts}
    store.put(f"{prefix}_metadata", json.dumps(metadata).encode())
