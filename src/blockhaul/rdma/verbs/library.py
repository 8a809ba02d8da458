"""libibverbs through cffi, with no compiler. As for libfabric, a test checks these layouts."""

import functools
import os
from typing import Any

import cffi

from blockhaul.rdma.errors import RdmaError, UnavailableError

CONSTANTS = {
    "IBV_PORT_ACTIVE": 4,
    "IBV_GID_TYPE_IB": 0,
    "IBV_GID_TYPE_ROCE_V2": 2,
    "IBV_ACCESS_LOCAL_WRITE": 1,
    "IBV_ACCESS_REMOTE_WRITE": 2,
    "IBV_QPT_RC": 2,
    "IBV_QPS_INIT": 1,
    "IBV_QPS_RTR": 2,
    "IBV_QPS_RTS": 3,
    "IBV_QP_STATE": 1 << 0,
    "IBV_QP_ACCESS_FLAGS": 1 << 3,
    "IBV_QP_PKEY_INDEX": 1 << 4,
    "IBV_QP_PORT": 1 << 5,
    "IBV_QP_AV": 1 << 7,
    "IBV_QP_PATH_MTU": 1 << 8,
    "IBV_QP_TIMEOUT": 1 << 9,
    "IBV_QP_RETRY_CNT": 1 << 10,
    "IBV_QP_RNR_RETRY": 1 << 11,
    "IBV_QP_RQ_PSN": 1 << 12,
    "IBV_QP_MAX_QP_RD_ATOMIC": 1 << 13,
    "IBV_QP_MIN_RNR_TIMER": 1 << 15,
    "IBV_QP_SQ_PSN": 1 << 16,
    "IBV_QP_MAX_DEST_RD_ATOMIC": 1 << 17,
    "IBV_QP_DEST_QPN": 1 << 20,
    "IBV_WR_RDMA_WRITE_WITH_IMM": 1,
    "IBV_WC_RECV_RDMA_WITH_IMM": 129,
}
_DECLARATIONS = """
union ibv_gid { uint8_t raw[16]; uint64_t _alignment; };
struct ibv_gid_entry { union ibv_gid gid; uint32_t gid_index, port_num, gid_type, ndev_ifindex; };
struct ibv_port_attr { int state, max_mtu, active_mtu, gid_tbl_len;
    uint32_t port_cap_flags, max_msg_sz, bad_pkey_cntr, qkey_viol_cntr;
    uint16_t pkey_tbl_len, lid; uint32_t _room[16]; };
struct ibv_context_ops { void *_before[11]; int (*poll_cq)(void *, int, void *);
    int (*req_notify_cq)(void *, int); void *_between[12];
    int (*post_send)(void *, void *, void *); int (*post_recv)(void *, void *, void *); };
struct ibv_context { void *device; struct ibv_context_ops ops; };
struct ibv_comp_channel { void *context; int fd; };
struct ibv_mr { void *context, *pd, *addr; size_t length; uint32_t handle, lkey, rkey; };
struct ibv_qp { void *context, *qp_context, *pd, *send_cq, *recv_cq, *srq;
    uint32_t handle, qp_num; };
struct ibv_qp_cap {
    uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data; };
struct ibv_qp_init_attr { void *qp_context, *send_cq, *recv_cq, *srq; struct ibv_qp_cap cap;
    int qp_type, sq_sig_all; };
struct ibv_global_route { union ibv_gid dgid; uint32_t flow_label;
    uint8_t sgid_index, hop_limit, traffic_class; };
struct ibv_ah_attr { struct ibv_global_route grh; uint16_t dlid;
    uint8_t sl, src_path_bits, static_rate, is_global, port_num; };
struct ibv_qp_attr { int qp_state, cur_qp_state, path_mtu, path_mig_state;
    uint32_t qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags; struct ibv_qp_cap cap;
    struct ibv_ah_attr ah_attr, alt_ah_attr; uint16_t pkey_index, alt_pkey_index;
    uint8_t en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer,
        port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout;
    uint32_t rate_limit; };
struct ibv_sge { uint64_t addr; uint32_t length, lkey; };
struct ibv_send_wr { uint64_t wr_id; void *next; struct ibv_sge *sg_list;
    int num_sge, opcode; uint32_t send_flags, imm_data;
    struct { struct { uint64_t remote_addr; uint32_t rkey; } rdma; } wr; uint64_t _room[10]; };
struct ibv_recv_wr { uint64_t wr_id; void *next; struct ibv_sge *sg_list; int num_sge; };
struct ibv_wc { uint64_t wr_id; int status, opcode; uint32_t vendor_err, byte_len, imm_data;
    uint32_t _room[6]; };
void **ibv_get_device_list(int *);
void ibv_free_device_list(void **);
struct ibv_context *ibv_open_device(void *);
int ibv_close_device(void *);
int ibv_query_port(void *, uint8_t, struct ibv_port_attr *);
ssize_t _ibv_query_gid_table(void *, struct ibv_gid_entry *, size_t, uint32_t, size_t);
void *ibv_alloc_pd(void *);
int ibv_dealloc_pd(void *);
struct ibv_mr *ibv_reg_mr(void *, void *, size_t, int);
int ibv_dereg_mr(void *);
struct ibv_comp_channel *ibv_create_comp_channel(void *);
int ibv_destroy_comp_channel(void *);
void *ibv_create_cq(void *, int, void *, void *, int);
int ibv_destroy_cq(void *);
struct ibv_qp *ibv_create_qp(void *, struct ibv_qp_init_attr *);
int ibv_modify_qp(void *, struct ibv_qp_attr *, int);
int ibv_destroy_qp(void *);
const char *ibv_wc_status_str(int);
"""

ffi: Any = cffi.FFI()
ffi.cdef("".join(f"#define {name} {value}\n" for name, value in CONSTANTS.items()) + _DECLARATIONS)


@functools.cache
def load() -> Any:
    try:
        lib = ffi.dlopen("libibverbs.so.1", ffi.RTLD_NODELETE)
        lib._ibv_query_gid_table  # noqa: B018 (the newest of these calls)
    except (OSError, AttributeError):
        raise UnavailableError(
            "it needs libibverbs 32 or later (on Debian, the package ibverbs-providers)"
        ) from None
    return lib


def made(pointer: Any, doing: str) -> Any:
    if not pointer:
        raise RdmaError(f"cannot {doing}: {os.strerror(ffi.errno)}")
    return pointer


def check(code: int, doing: str) -> None:
    if code:
        raise RdmaError(f"cannot {doing}: {os.strerror(abs(code))}")
