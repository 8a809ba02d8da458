"""Whole jobs, through the public API, against stores that misbehave as real ones have."""

import functools
import hashlib
import itertools
import os
import random
import re
import time
from collections import Counter
from datetime import datetime
from email.utils import formatdate

import pytest

from blockhaul import (
    KeyFile,
    NoRepositoryError,
    Observer,
    Repository,
    RetryPolicy,
    StoreError,
)
from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.job import Job
from blockhaul.stores.retrying import RetryingStore
from tests.support.s3_proxy import DROP, STALL, Reply, first, s3_error

BLOCK = 16 * KIB
NO_RETRIES = RetryPolicy(faults=0, throttling=0)
SLOW_DOWN = s3_error(503, "SlowDown")
DENIED = s3_error(403, "AccessDenied")


class User(Observer):
    """Opens the repository anew for each step, as the command line does."""

    def __init__(self, location, folder):
        self.location = location
        self.settings = {"observer": self}
        self.warnings = []
        self.backups = {}  # what each snapshot must restore to
        self._secret = KeyFile.generate(folder / "key")
        self._source, self._target = folder / "source", folder / "target"
        self._random = random.Random(0)
        self._content = bytearray(self._random.randbytes(8 * BLOCK) + bytes(2 * BLOCK) + b"tail")

    def warning(self, message):
        self.warnings.append(message)

    def open(self):
        return Repository.open(self.location, self._secret, **self.settings)

    def init(self):
        Repository.create(self.location, self._secret, block_size=BLOCK, **self.settings).close()

    def backup(self):
        self._content[BLOCK : 2 * BLOCK] = self._random.randbytes(BLOCK)
        self._source.write_bytes(self._content)
        with self.open() as repository:
            result = repository.backup(self._source)
        self.backups[result.snapshot.id] = bytes(self._content)
        return result

    def restore(self):
        assert self.backups
        with self.open() as repository:
            for snapshot, content in self.backups.items():
                repository.restore(snapshot, self._target)
                assert self._target.read_bytes() == content
                self._target.unlink()

    def verify(self):
        with self.open() as repository:
            result = repository.verify(read_data=True)
        assert result.problems == ()
        return result

    def do_everything(self):
        self.init()
        self.backup()
        assert self.backup().bytes_new == BLOCK
        self.restore()
        assert self.verify().snapshots == 2


class Clock:
    """Passes only in the pauses between retries, which take no real time."""

    now = 0.0

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    start = functools.partialmethod(RetryingStore.__init__, clock=lambda: clock.now)
    monkeypatch.setattr(RetryingStore, "__init__", start)
    monkeypatch.setattr(Job, "sleep", clock.sleep)
    return clock


@pytest.fixture
def user(proxy, s3_location, tmp_path):
    return User(s3_location, tmp_path)


def sent(proxy, method):
    return [request for request in proxy.requests if request.method == method]


def after(count, reply):
    seen = itertools.count()
    return lambda request: reply if next(seen) >= count else None


def twice_in_three(fault):
    """For each distinct request. Twice, since the first repeat may never reach the retry policy."""
    seen = Counter()

    def hook(request):
        key = (request.method, request.target, request.headers.get("range"))
        seen[key] += 1
        return fault(request) if seen[key] % 3 else None

    return hook


def test_a_store_that_rejects_framing_and_new_checksums_holds_backups(user, proxy):
    def reject(request):
        headers = " ".join(f"{name}: {value}" for name, value in request.headers.items())
        modern = re.search("chunked|STREAMING|x-amz-trailer|x-amz-(sdk-)?checksum", headers)
        return s3_error(400, "InvalidArgument") if modern else None

    proxy.hook = reject
    user.do_everything()
    checked = {r.path for r in sent(proxy, "PUT") if "content-md5" in r.headers}
    assert checked == {r.path for r in sent(proxy, "PUT")}


def test_a_store_that_keeps_the_raw_body_and_ignores_every_header_holds_backups(user, proxy, minio):
    def keep_raw(request):
        if request.method != "PUT":
            return None
        status, _ = minio.request("PUT", request.path, request.body)
        return Reply(status, {"etag": f'"{hashlib.md5(request.body).hexdigest()}"'})

    proxy.hook = keep_raw
    user.do_everything()
    [warning] = user.warnings
    assert "ignores put-if-absent" in warning


def test_init_refuses_a_store_that_frames_what_it_keeps(user, proxy, minio):
    def keep_framed(request):
        if request.method != "PUT":
            return None
        framed = b"%x\r\n%b\r\n0\r\n\r\n" % (request.size, request.body)
        return Reply(minio.request("PUT", request.path, framed)[0])

    proxy.hook = keep_framed
    with pytest.raises(StoreError, match="did not return an object as it was written"):
        user.init()
    with pytest.raises(NoRepositoryError):
        user.open()


@pytest.mark.parametrize("spared", [0, 4], ids=["from the first request", "midway"])
def test_each_job_outlasts_ten_minutes_of_throttling(user, proxy, clock, spared):
    for step in (user.init, user.backup, user.restore, user.verify):
        end, throttle = clock.now + 600, after(spared, SLOW_DOWN)
        proxy.hook = lambda request, end=end, throttle=throttle: (
            throttle(request) if clock.now < end else None
        )
        proxy.requests.clear()
        user.warnings.clear()
        step()
        assert clock.now >= end
        assert len(proxy.requests) < 150  # it backed off
        assert user.warnings
        assert all(re.search("SlowDown.*retrying", warning) for warning in user.warnings)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["backup", "restore", "verify"])
def test_endless_throttling_from_any_request_on_is_never_called_missing_or_damage(user, proxy, job):
    user.init()
    user.backup()
    user.settings["retry"] = NO_RETRIES
    failures = []
    for spared in range(100):
        proxy.hook = after(spared, SLOW_DOWN)
        try:
            getattr(user, job)()
        except StoreError as error:
            failures.append(str(error))
        else:
            break
    assert 4 < len(failures) < 100
    assert all(re.search("SlowDown.*gave up", failure) for failure in failures)
    assert not re.search("missing|damage", " ".join(failures + user.warnings))
    proxy.hook = None
    assert user.backup().bytes_new == BLOCK  # nothing was recorded as bad
    user.restore()
    user.verify()


def cut_listing(request):
    """One key to a page, and no token."""
    if "list-type" not in request.query:
        return None
    reply = request.forward()
    later = re.search(rb"(?<=</Contents>)<Contents>.*</Contents>", reply.body)
    if later:
        reply.body = reply.body.replace(later[0], b"").replace(
            b"Truncated>false", b"Truncated>true"
        )
    return reply


def test_listings_that_are_cut_short_with_no_token_lose_no_snapshot(user, proxy):
    proxy.hook = cut_listing
    user.do_everything()
    assert any("start-after" in request.query for request in proxy.requests)


def test_a_listing_that_cannot_be_continued_fails_and_is_not_called_damage(user, proxy):
    user.init()
    user.backup()
    user.backup()
    first_pages = {}

    def repeat_first_page(request):
        if "list-type" not in request.query:
            return None
        return first_pages.setdefault(request.query["prefix"], cut_listing(request))

    proxy.hook = repeat_first_page
    with pytest.raises(StoreError, match="cannot list all"):
        user.verify()
    proxy.hook = None
    user.restore()
    assert user.verify().snapshots == 2


@pytest.mark.parametrize(("setting", "served"), [("auto", "path"), ("virtual", "virtual")])
def test_a_store_with_one_addressing_style_holds_backups_in_a_dotted_bucket(
    user, proxy, minio, monkeypatch, setting, served
):
    bucket, host = minio.make_bucket(f"a.{os.urandom(4).hex()}"), f"localhost:{proxy.server_port}"
    monkeypatch.setenv("BLOCKHAUL_S3_ADDRESSING", setting)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}")
    monkeypatch.setenv("http_proxy", proxy.endpoint)  # so that no name is looked up
    wanted = host if served == "path" else f"{bucket}.{host}"
    proxy.hook = lambda request: None if request.headers["host"] == wanted else DENIED
    user.location = f"s3://{bucket}/prefix"
    user.do_everything()
    assert minio.request("GET", f"/{bucket}/prefix/config")[0] == 200


def too_skewed(server_time):
    reply = s3_error(403, "RequestTimeTooSkewed")
    reply.headers["date"] = formatdate(server_time, usegmt=True)
    return reply


def test_an_upload_called_skewed_although_the_clocks_agree_is_sent_again_quietly(user, proxy):
    proxy.hook = first(1, lambda request: too_skewed(time.time()), method="PUT")
    user.do_everything()
    refused, repeated, *_ = sent(proxy, "PUT")
    assert refused.path == repeated.path
    assert user.warnings == []


@pytest.mark.parametrize(("minutes", "side"), [(10, "ahead of"), (-10, "behind")])
def test_a_store_with_another_clock_holds_backups_and_the_offset_is_told(
    user, proxy, minutes, side
):
    def check_date(request):
        # MinIO, behind the proxy, allows 15 minutes from the true time.
        now = time.time() + 60 * minutes
        signed = datetime.fromisoformat(request.headers["x-amz-date"])
        return too_skewed(now) if abs(signed.timestamp() - now) > 300 else None

    proxy.hook = check_date
    user.do_everything()
    assert user.warnings
    assert all(f"10 min {side} this machine's" in warning for warning in user.warnings)


def test_a_store_that_denies_every_delete_holds_backups(user, proxy):
    proxy.hook = lambda request: DENIED if request.method == "DELETE" else None
    user.do_everything()
    assert ["/probes/" in request.path for request in sent(proxy, "DELETE")] == [True]
    assert user.warnings == []


def test_restore_and_verify_need_no_permission_to_write(user, proxy):
    user.init()
    user.backup()
    proxy.hook = lambda request: None if request.method == "GET" else DENIED
    user.restore()
    user.verify()
    assert ["is not recorded" in warning for warning in user.warnings] == [True]
    with pytest.raises(StoreError, match=r"cannot write.*AccessDenied"):
        user.backup()


def test_a_missing_bucket_is_named_at_once_and_is_not_created(user, proxy):
    user.location = "s3://no-such-bucket/prefix"
    for step in (user.init, user.open):
        with pytest.raises(NoRepositoryError, match=r"no-such-bucket.*create the bucket"):
            step()
    assert [request.method for request in proxy.requests] == ["GET", "GET"]


@pytest.mark.parametrize("setting", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_fail_at_once_and_are_not_taken_for_a_missing_repository(
    user, proxy, monkeypatch, setting
):
    user.init()
    user.backup()
    proxy.requests.clear()
    with monkeypatch.context() as wrong:
        wrong.setenv(setting, "hunter2")
        for step in (user.init, user.backup, user.restore, user.verify):
            with pytest.raises(StoreError, match=f"403.*check.*{setting}") as caught:
                step()
            assert "hunter2" not in str(caught.value)
    assert len(proxy.requests) == 4
    user.restore()


def lose_request(request):
    return DROP


def lose_reply(request):
    request.forward()
    return DROP


def break_reply_off(request):
    reply = request.forward()
    length = {"content-length": str(len(reply.body))}
    return Reply(reply.status, reply.headers | length, [reply.body[: len(reply.body) // 2]])


@pytest.mark.slow
@pytest.mark.parametrize("fault", [lose_request, lose_reply, break_reply_off])
def test_jobs_finish_although_every_request_fails_twice(user, proxy, clock, fault):
    proxy.hook = twice_in_three(fault)
    user.do_everything()
    assert clock.now > 0
    assert not any("put-if-absent" in warning for warning in user.warnings)


@pytest.mark.slow
def test_jobs_finish_although_an_upload_and_a_download_of_data_stall(user, proxy):
    stalled = set()

    def stall_once(request):
        if "/data/" not in request.path or request.method in stalled:
            return None
        stalled.add(request.method)
        return STALL

    proxy.hook = stall_once
    user.settings["timeout"] = 0.3
    user.do_everything()
    assert stalled == {"PUT", "GET"}


@pytest.mark.slow
def test_a_store_that_stalls_for_good_fails_the_backup_and_keeps_the_earlier_one(user, proxy):
    user.init()
    user.backup()
    proxy.hook = lambda request: STALL if "/data/" in request.path else None
    user.settings |= {"timeout": 0.3, "retry": RetryPolicy(faults=0.1)}
    with pytest.raises(StoreError, match=r"silent for 0\.3 s; gave up"):
        user.backup()
    proxy.hook = None
    user.settings = {}
    user.restore()
    assert user.verify().snapshots == 1
