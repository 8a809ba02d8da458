"""Telling what a volume holds by its first bytes."""

from blockhaul.filesystems.mapped import peek
from blockhaul.volumes.base import Volume

EXT, XFS, NTFS = "ext4", "XFS", "NTFS"
LUKS, BITLOCKER = "LUKS", "BitLocker"
LVM, SWAP = "LVM", "swap"
IMAGES = ("qcow2", "VMDK", "VHDX")

# The mark of ext4 is the shortest, and so the likeliest to be met by chance.
_MARKS = (
    (LUKS, 0, b"LUKS\xba\xbe"),
    (XFS, 0, b"XFSB"),
    (NTFS, 3, b"NTFS    "),
    (BITLOCKER, 3, b"-FVE-FS-"),
    *zip(IMAGES, (0, 0, 0), (b"QFI\xfb", b"KDMV", b"vhdxfile"), strict=True),
    ("ReFS", 3, b"ReFS\0"),
    ("exFAT", 3, b"EXFAT   "),
    ("FAT", 54, b"FAT1"),
    ("FAT", 82, b"FAT32"),
    *((LVM, sector * 512, b"LABELONE") for sector in range(4)),
    (SWAP, 4086, b"SWAPSPACE2"),
    ("Linux RAID", 4096, b"\xfc\x4e\x2b\xa9"),
    (EXT, 1080, b"\x53\xef"),
    ("Btrfs", 65600, b"_BHRfS_M"),
)


def kind_of(volume: Volume) -> str | None:
    found = (kind for kind, offset, mark in _MARKS if peek(volume, offset, len(mark)) == mark)
    return next(found, None)
