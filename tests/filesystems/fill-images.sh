#!/bin/bash
# Runs in the guest. Linux fills filesystems from tree.tar, and their images go to the share.
set -euo pipefail
share=$GUEST_SHARE
mkdir /run/work /run/mnt
cd /run/work
modprobe -a loop ext4 xfs fuse dm-mod dm-snapshot crc32c_generic

keep() { cp --sparse=always "$1" "$share/$2"; }

linux_filesystem() { # NAME SIZE MOUNT-OPTIONS MKFS...
    truncate -s "$2" "$1"
    device=$(losetup --find --show "$1")
    "${@:4}" "$device"
    mount -o "$3" "$device" /run/mnt
    # Space that is allocated and never written must read as zeros, whatever it held.
    cp "$share/noise" /run/mnt/stale
    sync /run/mnt/stale
    rm /run/mnt/stale
    sync -f /run/mnt
    fallocate -l 1M /run/mnt/unwritten
    mkdir /run/mnt/tree
    tar -xpf "$share/tree.tar" --acls --xattrs --xattrs-include='user.*' --numeric-owner \
        --warning=no-timestamp -C /run/mnt/tree
    setfattr -n security.selinux -v system_u:object_r:etc_t:s0 /run/mnt/unwritten
    if [[ $1 == xfs ]]; then
        touch /run/mnt/xattrs
        setfattr --restore="$share/xattrs"
    fi
    sync -f /run/mnt
    keep "$1" "$1-mounted"
    fsfreeze --freeze /run/mnt
    keep "$1" "$1-frozen"
    fsfreeze --unfreeze /run/mnt
    umount /run/mnt
    keep "$1" "$1"
}
linux_filesystem ext4 32M defaults mkfs.ext4 -q -b 4096
linux_filesystem xfs 310M uquota mkfs.xfs -q

truncate -s 32M ntfs
mkntfs -qQF ntfs 2>/dev/null
ntfs-3g -o compression,no_detach ntfs /run/mnt &
until mountpoint -q /run/mnt; do kill -0 $!; sleep 0.1; done
(
    cd /run/mnt
    mkdir -p Users/me packed case/a case/A junction
    setfattr -n system.ntfs_attrib_be -v 0x00000810 packed
    cp "$share/text" packed/text
    echo small >case/a/file
    echo capital >case/A/file
    echo linked >Users/me/first
    touch -d @1234567890.1234567 Users/me/first
    ln Users/me/first second
    ln -s Users/me interix
    dd if="$share/noise" of=holes bs=64K seek=32 count=1 status=none
    truncate -s 8M holes
    touch symlink deduplicated
    for name in junction symlink deduplicated; do
        setfattr -n system.ntfs_reparse_data -v "$(<"$share/$name")" $name
    done
)
umount /run/mnt
wait
keep ntfs ntfs

# Two disks: a partition of the first and all of the second are one volume group.
export DM_DISABLE_UDEV=1 LVM_SYSTEM_DIR=/run/work
cat >lvm.conf <<CONF
devices { use_devicesfile = 0 obtain_device_list_from_udev = 0 }
activation { udev_sync = 0 udev_rules = 0 monitoring = 0 }
backup { backup = 0 archive = 0 }
CONF
truncate -s 40M first second
sfdisk -q first <<<$'label: gpt\nstart=2048,size=2048\nstart=4096,size=65536'
one=$(losetup --find --show --offset 2M --sizelimit 32M first)
two=$(losetup --find --show second)
lvm <<COMMANDS >/dev/null
vgcreate -s 1M vg-0 $one $two
lvcreate -L 2M -n grown vg-0 $one
lvcreate -L 4M -n root vg-0 $one
lvextend -L 4M vg-0/grown $one
lvcreate -L 4M -n striped -i 2 -I 16K vg-0
lvcreate -L 6M -n snap -s vg-0/root $one
lvcreate -L 1M -n nothing --type zero -an -Zn vg-0
COMMANDS
for name in grown root striped; do
    dd if="$share/inner" of=/dev/mapper/vg--0-$name bs=1M conv=fsync status=none
done
keep first first
keep second second
