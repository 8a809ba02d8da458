"""A machine boots from its backup in MinIO: firmware, boot loader, kernel and root filesystem."""

import lzma
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from blockhaul.runtime.buffers import MIB
from tests.cli.conftest import bare  # noqa: F401
from tests.export.disks import exported
from tests.support import guest
from tests.support.programs import require
from tests.support.volumes import noise

BOOT, ROOT, END = MIB, 33 * MIB, 1024 * MIB
MBR_CODE = Path("/usr/lib/syslinux/mbr/mbr.bin")
MENU = """default linux
label linux
kernel /vmlinuz
append initrd=/initrd console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests
"""
FIRST_INIT = """#!/busybox sh
for module in /*.ko; do /busybox insmod $module; done
/busybox mkdir -p /dev /new
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 /dev/vda2 /new && exec /busybox switch_root /new /init
"""
INIT = """#!/busybox sh
/busybox mkdir /proc; /busybox mount -t proc proc /proc
/busybox cat /old /old >/new && /busybox rm /old && /busybox sync && /busybox fstrim / &&
    /busybox mount -n -t ext4 -o remount,ro /dev/vda2 / && echo the guest has written
/busybox reboot -f
"""


def run(*argv, **options):
    argv = list(map(str, argv))
    return subprocess.run(argv, check=True, capture_output=True, **options).stdout


def tree_with(folder, init):
    folder.mkdir()
    shutil.copy(shutil.which("busybox"), folder)
    (folder / "init").write_text(init)
    (folder / "init").chmod(0o755)
    return folder


def make_initrd(kernel, version):
    folder = tree_with(Path("first"), FIRST_INIT)
    wanted = ["virtio_pci", "virtio_blk", "crc32c_generic", "ext4"]
    listed = run("modprobe", "-C", "/dev/null", "-d", kernel, "-S", version, "-Da", *wanted)
    lines = (line.split() for line in listed.decode().splitlines())
    for number, module in enumerate(dict.fromkeys(w[1] for w in lines if w[0] == "insmod"), 100):
        with (lzma.open if module.endswith(".xz") else open)(module, "rb") as file:
            (folder / f"{number}.ko").write_bytes(file.read())
    names = "\n".join(path.name for path in folder.iterdir()).encode()
    Path("initrd").write_bytes(run("cpio", "-o", "-H", "newc", input=names, cwd=folder))


def make_disk(path, old):
    kernel = guest.kernel()
    [version] = (each.name for each in (kernel / "lib/modules").iterdir())
    make_initrd(kernel, version)
    with open(path, "wb") as disk:
        disk.write(MBR_CODE.read_bytes().ljust(446, b"\0"))
        for flag, kind, start, end in [(0x80, 0x0E, BOOT, ROOT), (0, 0x83, ROOT, END)]:
            disk.write(struct.pack("<B3xB3xII", flag, kind, start // 512, (end - start) // 512))
        disk.write(bytes(32) + b"\x55\xaa")
        disk.truncate(END)
    boot = ["-i", f"{path}@@{BOOT}"]
    run("mformat", *boot, "-T", (ROOT - BOOT) // 512, "-h", 16, "-s", 32, "-H", BOOT // 512)
    Path("syslinux.cfg").write_text(MENU)
    run("mcopy", *boot, "initrd", "syslinux.cfg", "::")
    run("mcopy", *boot, kernel / f"boot/vmlinuz-{version}", "::vmlinuz")
    run("syslinux", "--install", "--offset", BOOT, path)
    (tree_with(Path("root"), INIT) / "old").write_bytes(old)
    options = ["-F", "-t", "ext4", "-d", "root", "-E", f"offset={ROOT},nodiscard"]
    run("mke2fs", *options, path, f"{(END - ROOT) // MIB}M")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_guest_boots_from_minio_and_its_writes_are_committed(bare, s3_location):  # noqa: F811
    require("qemu-system-x86_64", "syslinux", "mformat", "mke2fs", "debugfs", "busybox", "cpio")
    make_disk("vm.img", old := noise(2 * MIB))
    repo = ["-r", s3_location, "--key-file", "key"]
    assert bare("init", *repo).status == 0
    first = bare("backup", "vm.img", "--name", "vm", "--json", *repo).json
    with exported("vm", "--nbd", "127.0.0.1:0", "--overlay", "overlay", *repo) as process:
        console = run(
            *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot", "-m", 256),
            *("-accel", "tcg", "-cpu", "Nehalem", "-serial", "stdio", "-drive"),
            f"file={process.served['uri']},format=raw,if=virtio,discard=unmap",
            stdin=subprocess.DEVNULL,
            timeout=300,
        )
    assert b"the guest has written" in console, console.decode(errors="replace")

    committed = bare("commit", "overlay", "--json", *repo).json
    assert committed["parent"] == first["snapshot"]
    assert committed["bytes_read"] < 16 * MIB
    assert bare("restore", "vm", "after.img", *repo).status == 0
    filesystem = f"after.img?offset={ROOT}"
    run("e2fsck", "-fn", filesystem)
    assert run("debugfs", "-R", "cat /new", filesystem) == old * 2
    assert run("debugfs", "-R", "cat /old", filesystem) == b""
    assert bare("verify", first["snapshot"], "--against", "vm.img", *repo).status == 0
