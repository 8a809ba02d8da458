"""Sound sessions of a host, to be damaged."""

import struct

from blockhaul.runtime.buffers import KIB
from tests.support import nvme
from tests.support.nvme import COMPARE, DATASET, FLUSH, READ, WRITE, blocks, data_pdu, entry, pdu

BLOCK = b"b" * 512


def io_traffic(digests):
    """A session that has each kind of PDU and command."""

    def capsule(opcode, cid, words, data=b"", **fields):
        fields = {"length": len(data), "sgl": 1 if data else 0x5A, **fields}
        return pdu(4, entry(opcode, cid, 1, words, **fields), data, digests=digests)

    return [
        capsule(WRITE, 1, blocks(0, 1), BLOCK),
        capsule(WRITE, 2, blocks(1, 2), length=1024),
        capsule(COMPARE, 3, blocks(0, 1), BLOCK, fuse=1),
        data_pdu(2, 2, 0, BLOCK, last=False, digests=digests, padding=8),
        capsule(WRITE, 4, blocks(0, 1), BLOCK, fuse=2),
        data_pdu(2, 2, 512, BLOCK, digests=digests),
        capsule(READ, 5, blocks(0, 64), length=32 * KIB),
        capsule(DATASET, 6, (0, 4), struct.pack("<IIQ", 0, 1, 5)),
        capsule(nvme.WRITE_ZEROES, 7, blocks(3, 3)),
        capsule(FLUSH, 8, ()),
    ]


def admin_traffic(digests):
    commands = [
        entry(nvme.IDENTIFY, 1, 1, (0,), length=4096),
        entry(nvme.GET_LOG, 2, 0, (0x7F_0002,), length=512),
        entry(nvme.SET_FEATURES, 3, 0, (7, 0x1_0001)),
        entry(nvme.GET_FEATURES, 4, 0, (6,)),
        entry(nvme.EVENT_REQUEST, 5),
        entry(nvme.FABRICS, 6, 4, (0, nvme.CSTS)),
        entry(nvme.FABRICS, 7, 0, (0, nvme.CC, nvme.ENABLED | 1 << 14)),
        entry(nvme.FABRICS, 8, 0, (0, nvme.CC, 0)),
    ]
    return [pdu(4, command, digests=digests) for command in commands]
