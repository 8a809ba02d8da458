"""The bindings declare C's structs by hand. The compiler says whether they match the headers."""

import subprocess

import pytest

from blockhaul.rdma.fabric import library as fabric
from blockhaul.rdma.verbs import library as verbs
from tests.support.programs import require, unavailable

FABRIC_HEADERS = [f"rdma/{name}.h" for name in ("fabric", "fi_cm", "fi_endpoint", "fi_rma")]
# The library reads or writes all of these, so ours must be no smaller.
ALLOCATED = {
    "fi_av_attr",
    "fi_cq_attr",
    "fi_cq_err_entry",
    "fi_msg_rma",
    "ibv_gid_entry",
    "ibv_port_attr",
}
ALLOCATED |= {"ibv_qp_init_attr", "ibv_qp_attr", "ibv_sge", "ibv_send_wr", "ibv_recv_wr", "ibv_wc"}


def claims(library):
    ffi = library.ffi
    yield from (f"{name} == {value}ULL" for name, value in library.CONSTANTS.items())
    for name in ffi.list_types()[1]:
        struct = f"struct {name}"
        if name in ALLOCATED:
            yield f"sizeof({struct}) <= {ffi.sizeof(struct)}"
        for path, offset, kind in fields(ffi.typeof(struct)):
            yield f"offsetof({struct}, {path}) == {offset}"
            yield f"sizeof((({struct} *)0)->{path}) == {ffi.sizeof(kind)}"


def fields(kind):
    for name, field in kind.fields:
        if name.startswith("_"):  # padding
            continue
        if field.type.kind in ("struct", "union"):
            for path, offset, inner in fields(field.type):
                yield f"{name}.{path}", field.offset + offset, inner
        else:
            yield name, field.offset, field.type


@pytest.mark.parametrize(
    ("library", "headers"),
    [(fabric, FABRIC_HEADERS), (verbs, ["infiniband/verbs.h"])],
    ids=["libfabric", "libibverbs"],
)
def test_the_declarations_match_the_headers(library, headers):
    require("cc")
    lines = [f"#include <{header}>" for header in ("stddef.h", *headers)]
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims(library)]
    assert len(lines) > 100
    command = ["cc", "-fsyntax-only", "-w", "-x", "c", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    if "No such file" in done.stderr:
        unavailable(f"{headers[0]} is not installed")
    assert (done.returncode, done.stderr) == (0, "")
