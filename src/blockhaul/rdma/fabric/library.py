"""libfabric through cffi, with no compiler.

Most of its calls are inline functions that go through tables, so the tables are declared here.
A struct that the library allocates is declared only as far as it is used. A test holds these
layouts to the real headers.
"""

import functools
import os
from typing import Any

import cffi

from blockhaul.rdma.errors import RdmaError, UnavailableError

CONSTANTS = {
    "FI_RMA": 1 << 2,
    "FI_READ": 1 << 8,
    "FI_WRITE": 1 << 9,
    "FI_RECV": 1 << 10,
    "FI_TRANSMIT": 1 << 11,
    "FI_REMOTE_READ": 1 << 12,
    "FI_REMOTE_WRITE": 1 << 13,
    "FI_COMPLETION": 1 << 24,
    "FI_DELIVERY_COMPLETE": 1 << 28,
    "FI_SOURCE": 1 << 57,
    "FI_MR_LOCAL": 1 << 2,
    "FI_MR_VIRT_ADDR": 1 << 4,
    "FI_MR_ALLOCATED": 1 << 5,
    "FI_MR_PROV_KEY": 1 << 6,
    "FI_EP_RDM": 3,
    "FI_THREAD_SAFE": 1,
    "FI_AV_TABLE": 2,
    "FI_CQ_FORMAT_CONTEXT": 1,
    "FI_WAIT_NONE": 0,
    "FI_WAIT_UNSPEC": 1,
    "FI_ENABLE": 6,
    "FI_EAGAIN": 11,
    "FI_EAVAIL": 259,
}
API_VERSION = 1 << 16 | 11
_DECLARATIONS = """
struct fi_ops { size_t size; int (*close)(void *); int (*bind)(void *, void *, uint64_t);
    int (*control)(void *, int, void *); };
struct fid { size_t fclass; void *context; struct fi_ops *ops; };
struct fi_tx_attr { uint64_t caps, mode, op_flags, msg_order, comp_order;
    size_t inject_size, size; };
struct fi_rx_attr { uint64_t caps, mode, op_flags, msg_order, comp_order;
    size_t total_buffered_recv, size; };
struct fi_ep_attr { int type; };
struct fi_domain_attr { void *domain; char *name;
    int threading, control_progress, data_progress, resource_mgmt, av_type, mr_mode;
    size_t mr_key_size; };
struct fi_fabric_attr { void *fabric; char *name, *prov_name; };
struct fi_info { struct fi_info *next; uint64_t caps, mode; uint32_t addr_format;
    size_t src_addrlen, dest_addrlen; void *src_addr, *dest_addr, *handle;
    struct fi_tx_attr *tx_attr; struct fi_rx_attr *rx_attr; struct fi_ep_attr *ep_attr;
    struct fi_domain_attr *domain_attr; struct fi_fabric_attr *fabric_attr; };
struct fi_av_attr { int type, rx_ctx_bits; size_t count, ep_per_node; void *name, *map_addr;
    uint64_t flags; };
struct fi_cq_attr { size_t size; uint64_t flags; int format, wait_obj, signaling_vector, wait_cond;
    void *wait_set; };
struct fi_cq_err_entry { void *op_context; uint64_t flags; size_t len; void *buf;
    uint64_t data, tag; size_t olen; int err, prov_errno; void *err_data; size_t err_data_size;
    uint64_t _room[8]; };
typedef int (*opener)(void *, void *, void *, void *);
struct iovec { void *iov_base; size_t iov_len; };
struct fi_rma_iov { uint64_t addr; size_t len; uint64_t key; };
struct fi_msg_rma { struct iovec *msg_iov; void **desc; size_t iov_count; uint64_t addr;
    struct fi_rma_iov *rma_iov; size_t rma_iov_count; void *context; uint64_t data; };
typedef ssize_t (*mover)(void *, struct fi_msg_rma *, uint64_t);
struct fi_ops_fabric { size_t size; opener domain; };
struct fid_fabric { struct fid fid; struct fi_ops_fabric *ops; };
struct fi_ops_domain { size_t size; opener av_open, cq_open, endpoint; };
struct fi_ops_mr { size_t size;
    int (*reg)(void *, void *, size_t, uint64_t, uint64_t, uint64_t, uint64_t, void *, void *); };
struct fid_domain { struct fid fid; struct fi_ops_domain *ops; struct fi_ops_mr *mr; };
struct fid_mr { struct fid fid; void *mem_desc; uint64_t key; };
struct fi_ops_av { size_t size; int (*insert)(void *, void *, size_t, void *, uint64_t, void *); };
struct fid_av { struct fid fid; struct fi_ops_av *ops; };
struct fi_ops_cq { size_t size; ssize_t (*read)(void *, void *, size_t); void *readfrom;
    ssize_t (*readerr)(void *, void *, uint64_t);
    ssize_t (*sread)(void *, void *, size_t, void *, int); void *sreadfrom;
    int (*signal)(void *); };
struct fid_cq { struct fid fid; struct fi_ops_cq *ops; };
struct fi_ops_cm { size_t size; void *setname; int (*getname)(void *, void *, size_t *); };
struct fi_ops_rma { size_t size; void *read, *readv; mover readmsg;
    void *write, *writev; mover writemsg; };
struct fid_ep { struct fid fid; void *ops; struct fi_ops_cm *cm; void *msg;
    struct fi_ops_rma *rma; };
uint32_t fi_version(void);
int fi_getinfo(uint32_t, const char *, const char *, uint64_t, void *, struct fi_info **);
struct fi_info *fi_dupinfo(void *);
void fi_freeinfo(void *);
int fi_fabric(void *, void *, void *);
const char *fi_strerror(int);
"""
# libfabric takes these only from the environment.
_REQUIRED = {
    "FI_MR_CACHE_MAX_COUNT": "0",  # a cached registration keeps its key alive after it is closed
    "FI_MR_CACHE_MONITOR": "disabled",
    "FI_SHM_DISABLE_CMA": "1",  # with it, the peer copies into our memory whenever it likes
    # Else peers send each other credits, and closing an endpoint that has one unread crashes
    # (libfabric's pull request 12674).
    "FI_OFI_RXM_USE_SRX": "1",
}
_DEFAULTS = {
    "FI_UNIVERSE_SIZE": "16",  # the default asks for a longer queue than some devices have
    "IPATH_NO_BACKTRACE": "1",  # else libraries that it links take over SIGINT and SIGTERM
    "HFI_NO_BACKTRACE": "1",
}

ffi: Any = cffi.FFI()
ffi.cdef("".join(f"#define {name} {value}\n" for name, value in CONSTANTS.items()) + _DECLARATIONS)


@functools.cache
def load() -> Any:
    unset = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
    os.environ.update(unset | _REQUIRED)
    try:
        return ffi.dlopen("libfabric.so.1", ffi.RTLD_NODELETE)
    except OSError:
        raise UnavailableError("it needs libfabric (on Debian, the package libfabric1)") from None


def check(result: int, doing: str) -> None:
    if result < 0:
        raise RdmaError(f"cannot {doing}: {ffi.string(load().fi_strerror(-result)).decode()}")
