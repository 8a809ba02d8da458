"""The contracts of a source and of a volume, against a real cluster."""

import contextlib

import pytest

from blockhaul import Request, open_source
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.job import Job
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.rbd.backend import BACKEND
from tests.sources.contract import Mirrored, SourceContract
from tests.sources.rbd.disks import LAYERING, RbdDisk
from tests.support.volumes import SparseVolume, noise
from tests.volumes import test_contract as volumes

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ceph")]


class TestImage(SourceContract):
    rounds = 8


class TestOtherLayouts:
    rounds = 8

    @pytest.fixture(params=["no fast-diff", "striped", "clone"])
    def volume(self, request, ceph, namespace):
        disk = RbdDisk(ceph, namespace)
        if request.param == "no fast-diff":
            return Mirrored(disk.create(features=LAYERING))
        if request.param == "striped":
            return Mirrored(disk.create(order=20, stripe_unit=64 * KIB, stripe_count=3))
        parent = RbdDisk(ceph).create(order=21)
        parent.write(content := noise(15 * MIB), 0)
        volume = Mirrored(disk.clone_of(parent, order=20))
        volume.model = SparseVolume(disk.size, {0: content})
        return volume

    def test_after_any_changes_and_failures_a_backup_equals_a_full_read(self, site, volume):
        check = SourceContract.test_after_any_changes_and_failures_a_backup_equals_a_full_read
        check(self, site, volume, seed=3)

    def test_a_rollback_after_any_changes_is_exact(self, site, volume):
        SourceContract.test_a_rollback_after_any_changes_is_exact(self, site, volume, seed=3)


class TestVolume:
    @pytest.fixture
    def stack(self):
        with contextlib.ExitStack() as stack:
            yield stack

    @pytest.fixture
    def filled(self, ceph):
        def fill(content):
            disk = RbdDisk(ceph).create(len(content), order=18)
            for offset in range(0, len(content), 256 * KIB):
                if any(piece := content[offset : offset + 256 * KIB]):
                    disk.write(piece, offset)
            return disk.locator

        return fill

    @pytest.fixture
    def captured(self, stack, filled):
        def capture(content):
            source, request = open_source(filled(content)), Request("0" * 16, pytest.fail)
            stack.enter_context(source.claim(request))
            return stack.enter_context(source.capture(request)).volumes[0].volume

        return capture

    @pytest.fixture
    def target(self, stack, filled):
        rules = TargetRules(overwrite=True)
        return lambda content: (
            stack.enter_context(BACKEND.target(filled(content), len(content), rules, Job())).volume
        )

    @pytest.fixture(params=["captured", "target"])
    def volume(self, request):
        return request.getfixturevalue(request.param)(volumes.CONTENT)

    @pytest.fixture
    def writable(self, target):
        return target(volumes.CONTENT)

    test_any_range_reads_right_from_many_threads_into_any_buffer = staticmethod(
        volumes.test_any_range_reads_right_from_many_threads_into_any_buffer
    )
    test_extents_are_in_order_lie_in_the_range_and_leave_out_only_zeros = staticmethod(
        volumes.test_extents_are_in_order_lie_in_the_range_and_leave_out_only_zeros
    )
    test_the_size_is_exact_and_the_estimate_of_data_lies_within_it = staticmethod(
        volumes.test_the_size_is_exact_and_the_estimate_of_data_lies_within_it
    )
    test_writes_and_zeros_change_their_range_alone_and_show_in_the_extents = staticmethod(
        volumes.test_writes_and_zeros_change_their_range_alone_and_show_in_the_extents
    )

    @pytest.mark.parametrize("size", [0, 1, 511, 4097, 1_572_864])
    def test_a_volume_of_an_awkward_size_reads_whole(self, request, size):
        volumes.test_a_volume_of_an_awkward_size_reads_whole(request, "captured", size)
