"""One transfer's queue pair and buffer, in a protection domain of their own.

So a key is worth nothing on any other connection, and nothing at all once this is closed.
"""

import contextlib
import secrets
import select
import socket
from typing import Any

from blockhaul.rdma.errors import RdmaError
from blockhaul.rdma.verbs.device import Port
from blockhaul.rdma.verbs.library import check, ffi, load, made
from blockhaul.rdma.wire import RcToken
from blockhaul.runtime.buffers import Bytes

# Other servers connect only while they handle READY, and drop what comes sooner. It is sent again
# after 4 µs times 2 to this power, which is 134 ms, up to 7 times.
_RESEND_AFTER = 15


class QueuePair:
    """It either receives into `buffer` or sends it. Not for two threads at once."""

    def __init__(self, port: Port, buffer: Bytes, *, receives: bool) -> None:
        self.psn = 1 + secrets.randbelow(2**24 - 1)
        self._lib = load()
        self._port = port
        self._receives = receives
        with contextlib.ExitStack() as stack:
            self._start(stack, buffer)
            self._resources = stack.pop_all()
        self.token = RcToken(self._pair.qp_num, port.gid, port.number, port.lid)

    def connect(self, peer: RcToken, psn: int) -> None:
        lib, port = self._lib, self._port
        route = {"dgid": {"raw": list(peer.gid)}, "sgid_index": port.gid_index, "hop_limit": 64}
        self._modify(
            lib.IBV_QPS_RTR,
            "AV PATH_MTU DEST_QPN RQ_PSN MAX_DEST_RD_ATOMIC MIN_RNR_TIMER",
            ah_attr={"grh": route, "dlid": peer.lid, "is_global": 1, "port_num": port.number},
            path_mtu=port.mtu,
            dest_qp_num=peer.number,
            rq_psn=psn,
            max_dest_rd_atomic=1,
            min_rnr_timer=12,
        )
        self._modify(
            lib.IBV_QPS_RTS,
            "TIMEOUT RETRY_CNT RNR_RETRY SQ_PSN MAX_QP_RD_ATOMIC",
            timeout=_RESEND_AFTER,
            retry_cnt=7,
            rnr_retry=7,
            sq_psn=self.psn,
            max_rd_atomic=1,
        )

    def start_write(self, address: int, key: int, cookie: int) -> None:
        piece = ffi.new("struct ibv_sge *", (self.address, self.size, self._region.lkey))
        request = ffi.new("struct ibv_send_wr *", {"sg_list": piece, "num_sge": 1})
        request.opcode, request.imm_data = (
            self._lib.IBV_WR_RDMA_WRITE_WITH_IMM,
            socket.htonl(cookie),
        )
        request.wr.rdma.remote_addr, request.wr.rdma.rkey = address, key
        result = self._port.context.ops.post_send(self._pair, request, ffi.new("void **"))
        check(result, "start the transfer")

    def wait(self, cookie: int, timeout: float) -> int:
        """For the one write, in either direction. Returns its length."""
        lib, ended = self._lib, ffi.new("struct ibv_wc *")
        event = select.poll()
        event.register(self._channel.fd, select.POLLIN)
        event.poll(timeout * 1000)  # it is never read, so it needs no acknowledgement
        if self._port.context.ops.poll_cq(self._queue, 1, ended) != 1:
            raise RdmaError(f"the transfer did not end within {timeout:.0f} s")
        if ended.status:
            cause = ffi.string(lib.ibv_wc_status_str(ended.status)).decode()
            raise RdmaError(f"cannot finish the transfer: {cause}")
        if not self._receives:
            return self.size
        if ended.opcode != lib.IBV_WC_RECV_RDMA_WITH_IMM or socket.ntohl(ended.imm_data) != cookie:
            raise RdmaError("what arrived is not this transfer's write")
        return int(ended.byte_len)

    def close(self) -> None:
        self._resources.close()

    def _start(self, stack: contextlib.ExitStack, buffer: Bytes) -> None:
        lib, context = self._lib, self._port.context

        def own(pointer: Any, release: Any, doing: str = "set up a queue pair") -> Any:
            stack.callback(release, made(pointer, doing))
            return pointer

        memory = stack.enter_context(ffi.from_buffer(buffer, require_writable=self._receives))
        domain = own(lib.ibv_alloc_pd(context), lib.ibv_dealloc_pd)
        access = lib.IBV_ACCESS_LOCAL_WRITE | lib.IBV_ACCESS_REMOTE_WRITE if self._receives else 0
        region = lib.ibv_reg_mr(domain, memory, len(memory), access)
        self._region = own(region, lib.ibv_dereg_mr, "register a buffer (see `ulimit -l`)")
        self.address, self.size = int(ffi.cast("uintptr_t", memory)), len(memory)
        self.key: int = region.rkey
        self._channel = own(lib.ibv_create_comp_channel(context), lib.ibv_destroy_comp_channel)
        queue = lib.ibv_create_cq(context, 2, ffi.NULL, self._channel, 0)
        self._queue = own(queue, lib.ibv_destroy_cq)
        check(context.ops.req_notify_cq(queue, 0), "set up a queue pair")
        wanted = ffi.new("struct ibv_qp_init_attr *", {"send_cq": queue, "recv_cq": queue})
        wanted.cap, wanted.qp_type, wanted.sq_sig_all = (1, 1, 1, 1, 0), lib.IBV_QPT_RC, 1
        self._pair = own(lib.ibv_create_qp(domain, wanted), lib.ibv_destroy_qp)
        self._modify(
            lib.IBV_QPS_INIT,
            "PKEY_INDEX PORT ACCESS_FLAGS",
            port_num=self._port.number,
            qp_access_flags=access,
        )
        if self._receives:  # for the write's immediate value; its bytes need no receive
            request = ffi.new("struct ibv_recv_wr *")
            check(context.ops.post_recv(self._pair, request, ffi.new("void **")), "post a receive")

    def _modify(self, state: int, names: str, **values: object) -> None:
        mask = sum(getattr(self._lib, f"IBV_QP_{name}") for name in ("STATE", *names.split()))
        attributes = ffi.new("struct ibv_qp_attr *", {"qp_state": state, **values})
        check(self._lib.ibv_modify_qp(self._pair, attributes, mask), "connect a queue pair")
