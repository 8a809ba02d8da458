"""The client, against a server that answers as a sound hub would not."""

import json
import threading
from argparse import Namespace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from blockhaul.cli.admin.waiting import wait_for
from blockhaul.fleet import client
from blockhaul.fleet.client import HubClient, HubUnavailableError
from blockhaul.fleet.records import NewJob, NewToken
from blockhaul.runtime.errors import BlockhaulError

HANG_UP = None
ME = (200, b'{"name": "me", "role": "admin", "version": "1", "newer": true}')


@pytest.fixture
def server(monkeypatch):
    """Gives its `answers` in turn, and notes its `requests`."""
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0)
    answers, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            requests.append((self.path, self.rfile.read(int(self.headers["Content-Length"] or 0))))
            if answer := answers.pop(0):
                status, body, *claimed = answer
                self.send_response_only(status)
                self.send_header("Location", "/elsewhere")
                self.send_header("Content-Length", str(sum(claimed) or len(body)))
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_POST = answer  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.005,)).start()
        hub = HubClient(f"http://127.0.0.1:{listener.server_port}/under/", "secret")
        yield SimpleNamespace(hub=hub, answers=answers, requests=requests)
        listener.shutdown()


@pytest.mark.parametrize("fault", [HANG_UP, (502, b"<html>"), (200, b'{"name"', 100)])
def test_a_question_is_asked_again_after_a_passing_fault(server, fault):
    server.answers += [fault, ME]
    assert server.hub.call("whoami").name == "me"
    assert [path for path, _ in server.requests] == ["/under/api/v1/whoami"] * 2


def test_jobs_are_sent_again_under_the_same_ids(server):
    server.answers += [HANG_UP, (200, b'{"ids": ["a"]}')]
    server.hub.start_jobs([NewJob("backup", volume="v")])
    first, second = (json.loads(body)["jobs"][0]["id"] for _, body in server.requests)
    assert first
    assert first == second


def test_a_job_that_may_have_started_is_not_said_to_have_been_turned_away(server):
    busy = (429, b'{"code": "too-many", "message": "busy; try again"}')
    for first, step in (HANG_UP, "may have acted"), (busy, "^busy; try again$"):
        server.answers += [first, busy, busy, busy]
        with pytest.raises(HubUnavailableError, match=step):
            server.hub.start_job(NewJob("backup", volume="v"))


@pytest.mark.parametrize("fault", [HANG_UP, (504, b"<html>")])
def test_what_is_not_safe_to_repeat_is_sent_once(server, fault):
    server.answers += [fault]
    with pytest.raises(HubUnavailableError, match="may have acted"):
        server.hub.call("create-token", request=NewToken("a", "viewer"))
    assert len(server.requests) == 1


@pytest.mark.parametrize("answer", [(302, b""), (200, b"<html>"), (200, b"{}"), (404, b"\xff")])
def test_another_server_is_not_taken_for_a_hub_and_no_redirect_is_followed(server, answer):
    server.answers += [answer, ME]
    with pytest.raises(BlockhaulError, match="does not answer as a hub does"):
        server.hub.call("whoami")
    assert len(server.requests) == 1


def test_a_wait_outlasts_an_outage_but_not_a_wrong_address():
    def hub(*states):
        remaining = iter(states)

        def job(id):
            if (state := next(remaining)) is HANG_UP:
                raise HubUnavailableError("no answer")
            known = {"kind": "backup", "volume_name": "db", "spoke_name": "a", "failures": []}
            return SimpleNamespace(state=state, **known)

        return SimpleNamespace(job=job)

    arguments = Namespace(timeout=None, quiet=True)
    assert wait_for(hub(HANG_UP, "failed"), arguments, ["just-started"])[0].state == "failed"
    assert wait_for(hub("queued", HANG_UP, "failed"), arguments, ["1"], has_answered=False)
    with pytest.raises(HubUnavailableError):
        wait_for(hub(HANG_UP), arguments, ["1"], has_answered=False)
