"""Who may see and change what."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from blockhaul.fleet.protocol import MOST_BODY_BYTES
from blockhaul.fleet.routes import ROUTES
from tests.fleet.hub.scripted import ScriptedSpoke, now, unique
from tests.support.hub import API

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hub")]

ODD = """<img src=x onerror="a()"> '; DROP TABLE jobs;-- %s ? 100% _ \\ {a}/b Ünï"""


def new_token(hub, role):
    return hub.call("POST", "/tokens", {"name": unique(role), "role": role})


def enrol(hub, token, name, credential=None):
    asked = {"name": name, "credential": credential or secrets.token_urlsafe(32)}
    return hub.request("POST", "/spoke/v1/enrol", asked, token=token)


def test_a_spoke_can_neither_see_nor_report_on_anothers_jobs(hub, spoke):
    stranger = ScriptedSpoke(hub, main=spoke.main)
    job = spoke.start()
    assert stranger.poll()["orders"] == []
    order = spoke.take()
    hub.call("POST", f"/jobs/{job}/cancel")
    before = spoke.job(job)

    claim = order | {"progress": {"phase": "theirs"}}
    assert stranger.poll(claim) == {"orders": [], "cancel": [], "send_inventory": False}
    for state in ("succeeded", "failed", "cancelled"):
        report = {"attempt": 1, "state": state, "started": now(), "finished": now()}
        report |= {"damaged": state == "failed", "result": {"snapshot": "theirs"}}
        status, refusal = stranger.send("report", report | {"job": job})
        unknown = stranger.send("report", report | {"job": "none"})
        assert (status, refusal["message"].replace(job, "none")) == (404, unknown[1]["message"])
    assert (spoke.job(job), spoke.listed("problems")) == (before, [])
    assert spoke.poll(order)["cancel"] == [{"job": job, "attempt": 1}]


def test_each_kind_of_token_opens_only_its_own_routes(sqlite_hub):
    hub, spoke = sqlite_hub, ScriptedSpoke(sqlite_hub)
    for token in ("", "wrong\xff", spoke.credential, hub.enrolment()):
        for route in ROUTES:
            assert hub.request(route.method, API + route.path, {}, token=token)[0] == 401
    poll = {"session": spoke.session, "free": 1, "wait": 0}
    assert spoke.send("poll", poll, hub.token)[0] == 401
    assert enrol(hub, hub.token, "x")[0] == 401


def test_a_viewer_changes_nothing(hub, spoke):
    viewer, policy, job = new_token(hub, "viewer"), spoke.policy(), spoke.start()
    spoke.start("verify")
    spoke.report(spoke.poll()["orders"][1], "failed", damaged=True)
    spoke.ended(spoke.listed("jobs")[0]["id"])
    ids = {
        "problems": spoke.listed("problems")[0]["id"],
        "spokes": spoke.id,
        "volumes": spoke.volume()["id"],
        "repositories": hub.call("GET", f"/repositories?q={spoke.main}")["items"][0]["id"],
        "jobs": job,
        "policies": policy,
        "tokens": viewer["id"],
        "enrolments": hub.call("POST", "/enrolments", {})["items"][0]["id"],
    }
    backup = {"kind": "backup", "volume": ids["volumes"]}
    bodies = {
        "change-spoke": {"max_jobs": 0},
        "change-repository": {"max_jobs": 0},
        "start-job": backup,
        "start-jobs": {"jobs": [backup]},
        "apply-policies": {"policies": [], "delete_others": True},
        "create-token": {"name": "mine", "role": "admin"},
    }

    def everything():
        fleet = ("spokes", "repositories", "policies", "tokens", "enrolments")
        own = [spoke.listed(what) for what in ("problems", "volumes", "jobs")]
        return own + [hub.call("GET", f"/{what}?limit=1000") for what in fleet]

    before = everything()
    for route in ROUTES:
        path = API + route.path.format(id=ids.get(route.path.split("/")[1]))
        status, _ = hub.request(
            route.method, path, bodies.get(route.name, {}), token=viewer["secret"]
        )
        assert status == (200 if route.method == "GET" and not route.admin_only else 403), route
    assert everything() == before
    tried = hub.call("GET", f"/audit?actor={viewer['name']}")["items"]
    assert {(each["action"], each["allowed"]) for each in tried} == {
        (route.name, False) for route in ROUTES if route.method != "GET"
    }


def test_a_revoked_token_stops_working_and_the_last_admin_stays(hub):
    token = new_token(hub, "admin")
    assert hub.call("GET", "/whoami", token=token["secret"])["name"] == token["name"]
    hub.call("DELETE", f"/tokens/{token['name']}")
    assert hub.request("GET", f"{API}/whoami", token=token["secret"])[0] == 401
    assert hub.request("DELETE", f"{API}/tokens/admin")[0] == 409

    entries = hub.call("GET", f"/audit?q={token['name']}")["items"]
    assert [(each["actor"], each["action"], each["address"]) for each in entries] == [
        ("admin", "revoke-token", "127.0.0.1"),
        ("admin", "create-token", "127.0.0.1"),
    ]


def test_no_secret_is_stored_or_logged(sqlite_hub):
    hub, enrolment = sqlite_hub, sqlite_hub.enrolment()
    spoke = ScriptedSpoke(hub, enrolment=enrolment)
    kept = b"".join(path.read_bytes() for path in hub.folder.rglob("*") if path.is_file())
    assert spoke.name.encode() in kept
    for secret in (hub.token, enrolment, spoke.credential, "secret-path"):
        assert secret.encode() not in kept


def test_a_one_time_token_enrols_one_spoke_and_again_only_that(hub):
    token = hub.enrolment(labels={"site": "eu"})
    tries = [(unique("spoke"), secrets.token_urlsafe(32)) for _ in range(4)]
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda each: enrol(hub, token, *each), tries))
    assert sorted(status for status, _ in replies) == [200, 401, 401, 401]
    assert [enrol(hub, token, *each) for each in tries] == replies
    (name,) = (reply["name"] for status, reply in replies if status == 200)
    assert hub.call("GET", f"/spokes/{name}")["labels"] == {"site": "eu"}

    (revoked,) = hub.call("POST", "/enrolments", {})["items"]
    hub.call("DELETE", f"/enrolments/{revoked['id']}")
    assert "revoked" in enrol(hub, revoked["secret"], "late")[1]["message"]


def test_only_a_token_for_its_name_replaces_a_spoke(hub, spoke):
    snapshot = spoke.back_up()
    assert enrol(hub, hub.enrolment(), spoke.name)[0] == 409
    successor = ScriptedSpoke(hub, enrolment=hub.enrolment(name=spoke.name))
    assert (successor.id, successor.volume()["last_snapshot"]) == (spoke.id, snapshot)
    assert spoke.send("poll", {"session": spoke.session, "free": 1})[0] == 401


def test_an_admins_labels_go_before_a_spokes_own(hub):
    spoke = ScriptedSpoke(hub, labels={"tier": "gold", "rack": "7"})
    tier = unique("tier")
    hub.call("PATCH", f"/spokes/{spoke.id}", {"labels": {"tier": tier}})
    spoke.discover("a")
    (found,) = hub.call("GET", f"/spokes?label=tier={tier}")["items"]
    assert found["labels"] == {"tier": tier, "rack": "7"}
    assert hub.call("GET", f"/spokes?label=tier={tier[:-1]}")["total"] == 0


def test_a_revoked_spoke_is_shut_out_even_of_a_poll_that_waits(hub, spoke):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(spoke.send, "poll", {"session": spoke.session, "free": 1})
        hub.call("DELETE", f"/spokes/{spoke.id}")
        assert waiting.result()[0] == 401


def test_a_clone_of_a_spoke_displaces_it(spoke):
    spoke.poll()
    first, spoke.session = spoke.session, "second"
    assert spoke.poll()["send_inventory"]
    spoke.discover("a")
    assert not spoke.poll()["send_inventory"]
    for route, message in (("poll", {"free": 1}), ("inventory", {})):
        assert spoke.send(route, message | {"session": first})[1]["code"] == "superseded"


def test_a_late_inventory_of_a_process_that_has_ended_displaces_nothing(spoke):
    spoke.poll()
    assert spoke.send("inventory", {"session": "ended"})[0] == 204
    assert spoke.poll()["send_inventory"]
    spoke.discover("a")
    job = spoke.start()
    assert spoke.take()["job"] == job


def test_a_spoke_of_another_release_is_understood(sqlite_hub):
    spoke = ScriptedSpoke(sqlite_hub, kinds=["backup", "teleport"], invented_later=[1])
    spoke.start()
    assert spoke.report(spoke.take(), invented_later={})
    status, refusal = sqlite_hub.request("POST", "/spoke/v2/poll", {})
    assert (status, "upgrade the hub" in refusal["message"]) == (404, True)


def test_odd_names_stay_as_they_are_and_are_found_and_paged(hub):
    spoke = ScriptedSpoke(hub, unique(ODD), [f"{ODD}{n}" for n in range(7)] + ["𝄞" * 900])
    assert hub.call("GET", f"/spokes/{quote(spoke.name, safe='')}")["name"] == spoke.name
    query, names = f"/volumes?limit=3&q={quote(spoke.name.upper())}", []
    page = hub.call("GET", query)
    assert page["total"] == 8
    while names.extend(each["source"] for each in page["items"]) or page["next"]:
        page = hub.call("GET", f"{query}&cursor={page['next']}")
    assert sorted(names) == [f"{ODD}{n}" for n in range(7)] + ["𝄞" * 900]
    assert hub.call("GET", f"/volumes?q={quote(spoke.name.replace('img', 'i%'))}")["total"] == 0


def test_a_page_may_end_at_the_longest_text(sqlite_hub):
    place = unique("s3://")
    for last in "ab":
        ScriptedSpoke(sqlite_hub, main=place.ljust(1023, "𝄞") + last)
    query = f"/repositories?limit=1&q={place}"
    following = sqlite_hub.call("GET", f"{query}&cursor={sqlite_hub.call('GET', query)['next']}")
    assert following["items"][0]["location"][-1] == "b"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/jobs?cursor=kaEw", None, 422),
        ("/jobs?q=%00", None, 422),
        ("/jobs?state=queued&state=failed", None, 422),
        ("/jobs?limit=1001", None, 422),
        ("/jobs/%00", None, 422),
        ("/jobs/%ff", None, 404),
        ("/tokens", b'{"name": "brief", "role": "admin", "valid_for": ""}', 422),
        ("/tokens", b'{"name": "schedule", "role": "admin"}', 409),
        ("/jobs", b'{"kind": "backup", "volume": "\xff"}', 422),
        ("/jobs", b'{"kind": "backup", "volume": "\\ud800"}', 422),
        pytest.param("/jobs", b'{"paths": ' + b"[" * 100_000, 422, id="deep"),
    ],
)
def test_bad_input_is_refused(postgres_hub, path, body, status):
    assert postgres_hub.request("POST" if body else "GET", API + path, body)[0] == status


def test_a_large_body_is_refused_before_it_is_read(sqlite_hub):
    large = {"Content-Length": str(MOST_BODY_BYTES + 1)}
    assert sqlite_hub.request("POST", f"{API}/jobs", b"", headers=large)[0] == 413
    assert sqlite_hub.request("POST", "/spoke/v1/enrol", b"", headers=large)[0] == 413
    assert sqlite_hub.request("POST", "/spoke/v1/inventory", b"", headers=large)[0] == 401
