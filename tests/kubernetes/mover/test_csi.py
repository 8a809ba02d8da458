"""The client of the SnapshotMetadata API, against a service that follows a script."""

import base64
import threading

import pytest
import trustme
from grpc import StatusCode
from msgspec.structs import replace

from blockhaul import CancelledError, UntrackedError
from blockhaul.kubernetes.mover import csi_messages
from blockhaul.kubernetes.mover.csi import CsiTracker
from blockhaul.kubernetes.mover.marks import Marks
from tests.support.kube.metadata import FIXED, VARIABLE, encode_reply

SIZE = 100


def changes(tracker, sleep=lambda seconds: None):
    marks = Marks(SIZE, 1)
    CsiTracker(tracker, "apps", "target", sleep).mark_changes("base", marks)
    return list(marks.marked(0, SIZE))


def test_messages_are_the_bytes_that_protoc_makes_of_the_published_schema():
    common = {"security_token": "t", "namespace": "n", "starting_offset": 1 << 40, "max_results": 7}
    allocated = csi_messages.AllocatedRequest(snapshot_name="s", **common)
    delta = csi_messages.DeltaRequest(base_snapshot_id="b", target_snapshot_name="s", **common)
    assert allocated.SerializeToString().hex() == "0a017412016e1a0173208080808080202807"
    assert delta.SerializeToString().hex() == "0a017412016e1a0162220173288080808080203007"
    sent = bytes.fromhex("0802108080808080201a060880201080041a080880808080201001")
    assert encode_reply(VARIABLE, 1 << 40, [(4096, 512), (1 << 33, 1)]) == sent
    reply = csi_messages.Reply.FromString(sent)
    assert (reply.block_metadata_type, reply.volume_capacity_bytes) == (2, 1 << 40)
    ranges = [(each.byte_offset, each.size_bytes) for each in reply.block_metadata]
    assert ranges == [(4096, 512), (1 << 33, 1)]


@pytest.mark.parametrize(
    ("kind", "ranges", "expected"),
    [
        (FIXED, [(0, 16), (16, 16), (96, 16)], [(0, 32), (96, 4)]),
        (VARIABLE, [(3, 1), (50, 25)], [(3, 1), (50, 25)]),
        (VARIABLE, [], []),
    ],
)
def test_both_kinds_of_range_are_taken(service, kind, ranges, expected):
    service.answer = lambda call, context: [encode_reply(kind, SIZE, [each]) for each in ranges]
    assert changes(service.tracker) == expected
    [call] = service.calls
    assert (call.token, call.namespace) == ("first-token", "apps")
    assert (call.base, call.target, call.start) == ("base", "target", 0)


def test_a_cut_stream_goes_on_from_its_last_range_with_the_newest_token(service, mounts):
    streams = iter([(10, 5), (12, 8), (30, 1), (40, 1), (50, 1), (99, 1)])  # the second overlaps

    def answer(call, context):
        yield encode_reply(VARIABLE, SIZE, [next(streams)])
        (mounts / "token").write_text(f"token-{len(service.calls)}")
        context.abort(StatusCode.DEADLINE_EXCEEDED, "too long")

    service.answer = answer
    assert changes(service.tracker) == [(10, 10), (30, 1), (40, 1), (50, 1), (99, 1)]
    assert [call.start for call in service.calls] == [0, 15, 20, 31, 41, 51]
    assert service.calls[-1].token == "token-5"


@pytest.mark.parametrize(
    ("code", "calls"),
    [(StatusCode.UNAVAILABLE, 4), (StatusCode.NOT_FOUND, 1), (StatusCode.PERMISSION_DENIED, 1)],
)
def test_only_a_failure_that_may_pass_is_tried_again_and_the_token_is_not_told(
    service, code, calls
):
    service.answer = lambda call, context: context.abort(code, f"no, {call.token}")
    with pytest.raises(UntrackedError, match=f"gave {code.name}: no, TOKEN$"):
        changes(service.tracker)
    assert len(service.calls) == calls


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([(VARIABLE, SIZE, [(10, 5), (14, 5)])], "out of order"),
        ([(VARIABLE, SIZE, [(50, 5)]), (VARIABLE, SIZE, [(10, 5)])], "out of order"),
        ([(VARIABLE, SIZE, [(-5, 10)])], "out of bounds"),
        ([(VARIABLE, SIZE, [(5, -1)])], "out of bounds"),
        ([(VARIABLE, SIZE, [(SIZE, 1)])], "out of bounds"),
        ([(0, SIZE, [(0, 1)])], "unknown or changing type"),
        ([(FIXED, SIZE, [(0, 1)]), (VARIABLE, SIZE, [(5, 1)])], "unknown or changing type"),
        ([(FIXED, SIZE, [(0, 1)]), (FIXED, SIZE - 1, [(5, 1)])], "two sizes"),
        ([(FIXED, SIZE + 16, [(0, 1)])], "said to have 116 bytes, and its device has 100"),
        ([(FIXED, 0, [])], "said to have 0 bytes"),
    ],
)
def test_a_reply_that_breaks_the_rules_spoils_the_answer(service, replies, cause):
    service.answer = lambda call, context: [encode_reply(*reply) for reply in replies]
    with pytest.raises(UntrackedError, match=cause):
        changes(service.tracker)


def test_a_reply_that_is_no_message_spoils_the_answer(service):
    service.answer = lambda call, context: [b"\xff\xff"]
    with pytest.raises(UntrackedError, match="INTERNAL"):
        changes(service.tracker)


def test_what_a_device_has_beyond_its_snapshot_counts_as_changed(service):
    service.answer = lambda call, context: [encode_reply(FIXED, 80, [(0, 8)])]
    assert changes(service.tracker) == [(0, 8), (80, 20)]


def test_no_token_goes_to_a_service_that_the_authority_does_not_vouch_for(service):
    other = base64.b64encode(trustme.CA().cert_pem.bytes()).decode()
    for ca_cert, cause in [(other, "UNAVAILABLE"), ("", "no certificate"), ("é", "no certificate")]:
        with pytest.raises(UntrackedError, match=cause):
            changes(replace(service.tracker, ca_cert=ca_cert))
    assert not service.calls


def test_a_job_that_is_stopped_does_not_wait_for_a_silent_service(service):
    ended = threading.Event()

    def answer(call, context):
        context.add_callback(ended.set)
        ended.wait()
        return []

    def sleep(seconds):
        if service.calls:
            raise CancelledError

    service.answer = answer
    with pytest.raises(CancelledError):
        changes(service.tracker, sleep)
    assert ended.wait(60)
