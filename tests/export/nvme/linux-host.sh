#!/bin/bash
# For the guest: Linux's NVMe/TCP host uses two targets at once, the second with digests.
#
#   linux-host.sh NQN PORT NQN PORT
#
# It prints "restart" when both targets should be killed and started again. The share holds
# "first", which each disk starts with, and "file", which ends up on each new filesystem.
set -euxo pipefail
trap '[ $? = 0 ] || dmesg | tail -n 40 >&2' EXIT
cd "$GUEST_SHARE"
modprobe -a nvme-tcp ext4 crc32c_generic

await() {
    for _ in {1..600}; do "$@" && return; sleep 0.1; done
    return 1
} 2>/dev/null
find_disk() { disk=$(grep -lx "$1" /sys/block/nvme?n1/device/subsysnqn | cut -d/ -f4) && [ -b "/dev/$disk" ]; }
sent=/sys/class/net/eth0/statistics/tx_bytes
has_sent() { [ "$(<$sent)" -gt "$1" ]; }
all_left() { [ "$(dmesg | grep -o 'nvme[0-9]*: Reconnecting' | sort -u | wc -l)" = 2 ]; }

disks=() jobs=() digests=()
while [ $# -gt 0 ]; do
    target=(--transport tcp --traddr 10.0.2.100 --trsvcid "$2" "${digests[@]}"
        --hostnqn nqn.2026-01.com.example:host --hostid 0d9f3c4e-7a51-4b0c-8e26-5f1a2b3c4d5e)
    nvme discover "${target[@]}" | grep -x "subnqn: *$1" >&2
    nvme connect "${target[@]}" --nqn "$1" --nr-write-queues 1 --reconnect-delay 1 >&2
    await find_disk "$1"
    [ "$(<"/sys/block/$disk/queue/logical_block_size")" = 512 ]
    cmp -n "$(stat -c %s first)" first "/dev/$disk"
    nvme compare "/dev/$disk" --start-block 0 --block-count 0 --data-size 512 --data first >&2
    blkdiscard --force --zeroout --length 4096 "/dev/$disk"
    cmp -n 4096 /dev/zero "/dev/$disk"
    { nvme compare "/dev/$disk" -s 0 -c 0 -z 512 -d first 2>&1 || :; } | grep 'Compare Failure' >&2
    mkfs.ext4 -q -F -b 4096 "/dev/$disk"
    mkdir "/run/$disk"
    mount "/dev/$disk" "/run/$disk"
    cp file "/run/$disk/"
    sync "/run/$disk/file"
    disks+=("$disk") jobs+=(--name "$disk" --directory "/run/$disk") digests=(--hdr-digest --data-digest)
    shift 2
done

before=$(<$sent)
fio --thread --ioengine libaio --direct 1 --iodepth 16 --rw randwrite --bsrange 4k-128k --size 8M \
    --verify crc32c --verify_fatal 1 --verify_state_save 0 "${jobs[@]}" >&2 &
await has_sent $((before + 3000000))
kill -STOP $! # so that it cannot be done before the targets are gone
echo restart
await all_left
kill -CONT $!
wait $!

for disk in "${disks[@]}"; do
    umount "/run/$disk"
    mount "/dev/$disk" "/run/$disk"
    cmp file "/run/$disk/file"
    umount "/run/$disk"
    e2fsck -fn "/dev/$disk" >&2
done
nvme disconnect-all
dmesg >dmesg
