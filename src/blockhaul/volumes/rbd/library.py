"""The C functions of librados and librbd that are used. They are loaded at the first connection.

Every call releases the GIL.
"""

import errno
import functools
import os
from typing import Any

from cffi import FFI

from blockhaul.runtime.errors import VolumeError

_LIBRBD = "librbd.so.1"
_DECLARATIONS = """
typedef void (*on_notify)(void *, uint64_t id, uint64_t cookie, uint64_t sender, void *, size_t);
int rados_create2(void **, const char *cluster, const char *user, uint64_t flags);
int rados_conf_read_file(void *, const char *);
int rados_conf_parse_env(void *, const char *);
int rados_conf_get(void *, const char *, char *, size_t);
int rados_conf_set(void *, const char *, const char *);
int rados_connect(void *);
void rados_shutdown(void *);
int rados_cluster_fsid(void *, char *, size_t);
uint64_t rados_get_instance_id(void *);
int rados_ioctx_create(void *, const char *, void **);
void rados_ioctx_set_namespace(void *, const char *);
int64_t rados_ioctx_get_id(void *);
void rados_ioctx_destroy(void *);
int rados_exec(void *, const char *, const char *, const char *, const char *, size_t,
               char *, size_t);
int rados_watch2(void *, const char *, uint64_t *, on_notify, void (*)(void *, uint64_t, int),
                 void *);
int rados_unwatch2(void *, uint64_t);
int rados_watch_flush(void *);
int rados_notify2(void *, const char *, const char *, int, uint64_t ms, char **, size_t *);
int rados_notify_ack(void *, const char *, uint64_t id, uint64_t cookie, const char *, int);
void rados_buffer_free(char *);
int rados_pool_reverse_lookup(void *, int64_t, char *, size_t);
void rados_ioctx_snap_set_read(void *, uint64_t);
int rados_aio_create_completion2(void *, void *, void **);
int rados_aio_stat(void *, const char *, void *, uint64_t *size, long *mtime);
int rados_aio_wait_for_complete(void *);
int rados_aio_get_return_value(void *);
uint64_t rados_aio_get_version(void *);
void rados_aio_release(void *);

typedef struct { char *id; char *name; } image_spec;
typedef struct {
    int64_t pool_id; char *pool; char *space; char *id; char *name; bool trash;
} parent_image;
typedef struct { uint64_t id; int space; char *name; } parent_snapshot;
typedef struct { uint64_t id; uint64_t size; const char *name; } snapshot_info;
typedef struct { char *address; int64_t id; uint64_t cookie; } watcher;
typedef struct {
    uint64_t size; uint64_t object_size; uint64_t objects; int order;
    char prefix[24]; int64_t parent_pool; char parent_name[96];
} image_info;
typedef struct {
    int state; size_t peer_count; char *peers; bool is_complete;
    char *primary; uint64_t primary_snapshot; uint64_t last_copied;
} mirror_snapshot;
int rbd_list2(void *, image_spec *, size_t *);
void rbd_image_spec_list_cleanup(image_spec *, size_t);
int rbd_namespace_list(void *, char *, size_t *);
int rbd_namespace_exists(void *, const char *, bool *);
int rbd_create(void *, const char *, uint64_t, int *);
int rbd_rename(void *, const char *, const char *);
int rbd_remove(void *, const char *);
int rbd_open_read_only(void *, const char *, void **, const char *);
int rbd_open_by_id(void *, const char *, void **, const char *);
int rbd_open_by_id_read_only(void *, const char *, void **, const char *);
int rbd_close(void *);
int rbd_stat(void *, image_info *, size_t);
int rbd_get_old_format(void *, uint8_t *);
int rbd_get_id(void *, char *, size_t);
int rbd_get_block_name_prefix(void *, char *, size_t);
int64_t rbd_get_data_pool_id(void *);
int rbd_get_features(void *, uint64_t *);
int rbd_get_stripe_count(void *, uint64_t *);
int rbd_get_overlap(void *, uint64_t *);
int rbd_get_parent(void *, parent_image *, parent_snapshot *);
void rbd_linked_image_spec_cleanup(parent_image *);
void rbd_snap_spec_cleanup(parent_snapshot *);
int rbd_watchers_list(void *, watcher *, size_t *);
void rbd_watchers_list_cleanup(watcher *, size_t);
int rbd_snap_list(void *, snapshot_info *, int *);
void rbd_snap_list_end(snapshot_info *);
int rbd_snap_get_id(void *, const char *, uint64_t *);
int rbd_snap_get_mirror_namespace(void *, uint64_t, mirror_snapshot *, size_t);
int rbd_snap_mirror_namespace_cleanup(mirror_snapshot *, size_t);
int rbd_snap_set_by_id(void *, uint64_t);
int rbd_snap_create(void *, const char *);
int rbd_snap_remove(void *, const char *);
int rbd_lock_acquire(void *, int mode);
int rbd_resize(void *, uint64_t);
int rbd_diff_iterate2(void *, const char *since, uint64_t, uint64_t, uint8_t include_parent,
                      uint8_t whole_object, int (*)(uint64_t, size_t, int, void *), void *);
ssize_t rbd_read2(void *, uint64_t, size_t, char *, int flags);
ssize_t rbd_write(void *, uint64_t, size_t, const char *);
ssize_t rbd_write_zeroes(void *, uint64_t, size_t, int, int);
ssize_t rbd_compare_and_write(void *, uint64_t, size_t, const char *expected, const char *,
                              uint64_t *mismatch, int flags);
int rbd_flush(void *);
"""
_NO_RIGHT = "check the Ceph user's key and capabilities (`ceph auth get`)"
_NO_ROOM = "free space in the pool, or raise its quota"
_NEXT_STEPS = {
    errno.EPERM: _NO_RIGHT,
    errno.EACCES: _NO_RIGHT,
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.ENOENT: "check that nothing else removes or renames it",
    errno.EROFS: "it is a mirror's copy, or a client that has it mapped will not share its lock",
    errno.ESHUTDOWN: "the cluster has blocklisted this client, so see `ceph osd blocklist ls`",
}

ffi: Any = FFI()
ffi.cdef(_DECLARATIONS)


class CephError(VolumeError):
    def __init__(self, action: str, code: int, step: str | None = None) -> None:
        step = step or _NEXT_STEPS.get(code, "see `ceph status`")
        super().__init__(f"cannot {action}: {os.strerror(code)}; {step}")
        self.code = code


@functools.cache
def load() -> Any:
    """librbd, and through it the librados that it was built with."""
    try:
        library = ffi.dlopen(_LIBRBD)
        library.rbd_write_zeroes  # noqa: B018 (the newest of the functions)
    except (OSError, AttributeError) as error:
        raise VolumeError(
            f"rbd: needs {_LIBRBD} of Ceph 16 or later; install the package librbd1"
        ) from error
    return library


def text(pointer: Any) -> str:
    return os.fsdecode(ffi.string(pointer))
