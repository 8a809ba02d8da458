"""A libfabric endpoint, which serves one transfer at a time.

Closing it is the only sure way to stop a transfer that has begun: tcp checks a key once, and
then takes the bytes as they come. So no two transfers share one, and any failure closes it.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

from blockhaul.rdma.addresses import Address
from blockhaul.rdma.errors import RdmaError, UnavailableError
from blockhaul.rdma.fabric.library import API_VERSION, check, ffi, load
from blockhaul.rdma.wire import FabricToken
from blockhaul.runtime.buffers import MIB, Bytes

MOST_PEERS = 16
_PIECE = MIB  # a transfer has stalled if no piece of it ends
_IN_FLIGHT = 8
_QUEUE = 64
_LONGEST_NAME = 192
_NET_BECAME_TCP = 1 << 16 | 18
_SPINS = 50  # polls of shared memory before the first sleep


class Provider:
    """One of libfabric's, at one local address."""

    def __init__(self, wanted: str, local: Address | None) -> None:
        lib = load()
        if wanted == "tcp" and lib.fi_version() < _NET_BECAME_TCP:
            wanted = "net"  # the older `tcp` crashes if a read is cut short
        self.is_shared_memory = wanted == "shm"
        self.where = f" at {local}" if local and not self.is_shared_memory else ""
        hints, found = lib.fi_dupinfo(ffi.NULL), ffi.new("struct fi_info **")
        hints.caps = lib.FI_RMA | lib.FI_READ | lib.FI_WRITE
        hints.caps |= lib.FI_REMOTE_READ | lib.FI_REMOTE_WRITE
        hints.ep_attr.type = lib.FI_EP_RDM
        hints.tx_attr.op_flags = lib.FI_DELIVERY_COMPLETE
        hints.tx_attr.size = hints.rx_attr.size = _QUEUE
        hints.domain_attr.threading = lib.FI_THREAD_SAFE
        if wanted.startswith("verbs"):  # given virtual addresses, shm would check no key
            hints.domain_attr.mr_mode = (
                lib.FI_MR_LOCAL | lib.FI_MR_VIRT_ADDR | lib.FI_MR_ALLOCATED | lib.FI_MR_PROV_KEY
            )
        hints.fabric_attr.prov_name = name = ffi.new("char[]", wanted.encode())
        node = str(local).encode() if self.where else None
        flags = lib.FI_SOURCE if node else 0
        failed = lib.fi_getinfo(API_VERSION, node or ffi.NULL, ffi.NULL, flags, hints, found)
        hints.fabric_attr.prov_name = ffi.NULL  # it is ours to free
        ffi.release(name)
        lib.fi_freeinfo(hints)
        if failed:
            raise UnavailableError(
                f"libfabric finds no device for {wanted}{self.where}; see `fi_info`"
            )
        self.info = ffi.gc(found[0], lib.fi_freeinfo)
        self.name: str = ffi.string(self.info.fabric_attr.prov_name).decode()


class Endpoint:
    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self.peers: dict[bytes, int] = {}
        self._lib = load()
        self._opened: list[Any] = []
        self._entries = ffi.new("void *[]", _IN_FLIGHT)
        self._quiet_polls = 0
        try:
            self._start()
        except RdmaError as error:
            self.close()
            raise UnavailableError(f"{error}{provider.where}") from None

    @property
    def is_open(self) -> bool:
        return bool(self._opened)

    @contextlib.contextmanager
    def lend(self, buffer: Bytes, *, writable: bool) -> Iterator[FabricToken]:
        """Let the token's holder reach `buffer`. Leave by an exception unless it has finished."""
        lib, returned = self._lib, threading.Event()
        access = lib.FI_REMOTE_WRITE if writable else lib.FI_REMOTE_READ
        with self._registered(buffer, access, writable=writable) as (memory, region):
            is_virtual = self.provider.info.domain_attr.mr_mode & lib.FI_MR_VIRT_ADDR
            base = int(ffi.cast("uintptr_t", memory)) if is_virtual else 0
            # Providers accept connections, and those in software move bytes, only while polled.
            poller = threading.Thread(target=self._serve, args=(returned,), daemon=True)
            poller.start()
            try:
                yield FabricToken(base, len(memory), self.provider.name, self.name, region.key)
            finally:
                returned.set()
                if not self.provider.is_shared_memory:
                    self._queue.ops.signal(self._queue)
                poller.join()

    def move(
        self, token: FabricToken, buffer: Bytes, offset: int, timeout: float, *, pull: bool
    ) -> None:
        """Read or write another endpoint's window, from `offset` in it."""
        lib = self._lib
        access = lib.FI_READ if pull else lib.FI_WRITE
        with self._registered(buffer, access, writable=pull) as (memory, region):
            peer, size = self._peer(token.endpoint), len(memory)
            posted = pending = 0
            deadline = time.monotonic() + timeout
            while posted < size or pending:
                if posted < size and pending < _IN_FLIGHT:
                    length = min(_PIECE, size - posted)
                    there = token.base + offset + posted, length, token.key
                    result = self._post(memory + posted, region, peer, there, pull=pull)
                    if result != -lib.FI_EAGAIN:  # as it is until the two have connected
                        check(result, "start the transfer")
                        posted, pending = posted + length, pending + 1
                        continue
                if ended := self._poll(50 if pending else 1):
                    pending, deadline = pending - ended, time.monotonic() + timeout
                elif time.monotonic() > deadline:
                    raise RdmaError(f"the transfer stalled for {timeout:g} s")

    def close(self) -> None:
        while self._opened:
            _close(self._opened.pop())

    def _start(self) -> None:
        lib, info = self._lib, self.provider.info
        fabric = self._open("fabric", lib.fi_fabric, info.fabric_attr)
        domain = self._domain = self._open("domain", fabric.ops.domain, fabric, info)
        table = ffi.new("struct fi_av_attr *", {"type": lib.FI_AV_TABLE, "count": MOST_PEERS})
        self._table = self._open("av", domain.ops.av_open, domain, table)
        queue = ffi.new("struct fi_cq_attr *", {"size": _QUEUE, "format": lib.FI_CQ_FORMAT_CONTEXT})
        queue.wait_obj = lib.FI_WAIT_NONE if self.provider.is_shared_memory else lib.FI_WAIT_UNSPEC
        self._queue = self._open("cq", domain.ops.cq_open, domain, queue)
        if self.provider.name.startswith("verbs"):
            self._refuse_cached_keys()
        endpoint = self._endpoint = self._open("ep", domain.ops.endpoint, domain, info)
        ops, doing = endpoint.fid.ops, "set up an endpoint"
        check(ops.bind(endpoint, self._table, 0), doing)
        check(ops.bind(endpoint, self._queue, lib.FI_TRANSMIT | lib.FI_RECV), doing)
        check(ops.control(endpoint, lib.FI_ENABLE, ffi.NULL), doing)
        name, length = ffi.new("char[]", _LONGEST_NAME), ffi.new("size_t *", _LONGEST_NAME)
        check(endpoint.cm.getname(endpoint, name, length), doing)
        self.name: bytes = ffi.buffer(name, length[0])[:]

    def _open(self, kind: str, call: Any, *arguments: Any) -> Any:
        made = ffi.new(f"struct fid_{kind} **")
        check(call(*arguments, made, ffi.NULL), f"open libfabric's {kind}")
        self._opened.append(made[0])
        return made[0]

    def _refuse_cached_keys(self) -> None:
        """Another library in this process may have started libfabric before we set it up."""
        page, access = bytearray(4096), self._lib.FI_REMOTE_READ
        with (
            self._registered(page, access, writable=False) as (_, first),
            self._registered(page, access, writable=False) as (_, second),
        ):
            is_cached = first.key == second.key
        if is_cached:
            raise RdmaError("libfabric keeps closed keys alive; set FI_MR_CACHE_MAX_COUNT=0")

    @contextlib.contextmanager
    def _registered(
        self, buffer: Bytes, access: int, *, writable: bool
    ) -> Iterator[tuple[Any, Any]]:
        domain, made = self._domain, ffi.new("struct fid_mr **")
        key = secrets.randbits(8 * min(8, self.provider.info.domain_attr.mr_key_size) - 1)
        with ffi.from_buffer(buffer, require_writable=writable) as memory:
            result = domain.mr.reg(domain, memory, len(memory), access, 0, key, 0, made, ffi.NULL)
            check(result, "register a buffer (see `ulimit -l`)")
            try:
                yield memory, made[0]
            except BaseException:
                self._opened.insert(-1, made[0])  # to be closed next after the endpoint itself
                self.close()
                raise
            _close(made[0])

    def _post(
        self, here: Any, region: Any, peer: int, there: tuple[int, int, int], *, pull: bool
    ) -> int:
        lib, rma = self._lib, self._endpoint.rma
        local = ffi.new("struct iovec *", (here, there[1]))
        remote, owners = ffi.new("struct fi_rma_iov *", there), ffi.new("void **", region.mem_desc)
        message = ffi.new("struct fi_msg_rma *", (local, owners, 1, peer, remote, 1))
        if pull:
            return int(rma.readmsg(self._endpoint, message, lib.FI_COMPLETION))
        # Said with each write, since `net` ignores the default and would end one as it is sent.
        flags = lib.FI_COMPLETION | lib.FI_DELIVERY_COMPLETE
        return int(rma.writemsg(self._endpoint, message, flags))

    def _peer(self, name: bytes) -> int:
        if name not in self.peers:
            # The provider reads as many bytes as it expects, whatever the token held.
            padded, peer = ffi.new("char[]", name.ljust(256, b"\0")), ffi.new("uint64_t *")
            if self._table.ops.insert(self._table, padded, 1, peer, 0, ffi.NULL) != 1:
                raise RdmaError("libfabric does not take the token's endpoint")
            self.peers[name] = peer[0]
        return self.peers[name]

    def _serve(self, returned: threading.Event) -> None:
        self._quiet_polls = 0
        while not returned.is_set():
            with contextlib.suppress(RdmaError):  # the server hears of it too, and answers
                self._poll(50)

    def _poll(self, milliseconds: int) -> int:
        """Make progress. Returns how many operations have ended."""
        queue = self._queue
        if self.provider.is_shared_memory:  # it has nothing to wait on
            count: int = queue.ops.read(queue, self._entries, _IN_FLIGHT)
            self._quiet_polls = 0 if count > 0 else self._quiet_polls + 1
            if self._quiet_polls > _SPINS:
                time.sleep(50e-6)
        else:
            count = queue.ops.sread(queue, self._entries, _IN_FLIGHT, ffi.NULL, milliseconds)
        if count == -self._lib.FI_EAVAIL:
            entry = ffi.new("struct fi_cq_err_entry *")
            queue.ops.readerr(queue, entry, 0)
            check(-abs(entry.err) or -1, "finish the transfer")
        return max(count, 0)


def _close(handle: Any) -> None:
    handle.fid.ops.close(handle)
