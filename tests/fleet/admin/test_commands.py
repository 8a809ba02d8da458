"""Each action of `blockhaul fleet`, against a real hub that has TLS."""

import re
from pathlib import Path

import pytest
import trustme

from blockhaul.cli.admin import showing
from blockhaul.fleet.client import HubClient
from tests.support.hub import running_hub
from tests.support.sites import connected_sites, site

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fleet-commands")]

SITES = [
    site("alpha", "db", "web", "slow", "broken", "a/b?c#%", labels={"region": "eu"}),
    site("beta", "db", "\x1b[2Jclear", repository="shared"),
    site("doomed"),
]
POLICY = """
[[policy]]
name = "eu/nightly"
repository = "main"
schedule = "0 0 29 2 *"
objective = "26h"
select = { spoke-labels = { region = "eu" }, sources = ["*/db", "*/web"] }
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("hub"), trustme.CA()
    pem, ca_file = folder / "hub.pem", str(folder / "ca.pem")
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = ("--tls-cert", pem, "--tls-key", pem)
    with running_hub(folder, *tls) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        with connected_sites(HubClient(hub.url, hub.token, ca_file=ca_file), SITES, ca_file):
            yield {"HUB": hub.url, "HUB_TOKEN": hub.token, "HUB_CA_FILE": ca_file}


@pytest.fixture(autouse=True)
def signed_in(environment, isolated_environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(f"BLOCKHAUL_{name}", value)


def test_a_hub_is_trusted_only_through_its_ca(fleet, monkeypatch):
    assert fleet("whoami", "--json").json["role"] == "admin"
    trustme.CA().cert_pem.write_to_path("other.pem")
    assert fleet("whoami", "--ca-file", "other.pem").failed(1, "is not trusted")
    monkeypatch.delenv("BLOCKHAUL_HUB_CA_FILE")
    assert fleet("whoami").failed(1, "give the hub's CA with --ca-file")


def test_a_viewers_token_only_looks_and_can_be_revoked(fleet):
    secret = fleet("tokens", "create", "wall", "--role", "viewer", "--valid-for", "1d").out
    Path("token").write_text(f"\r\n{secret.strip()}\r\n", "utf-8-sig")
    viewer = ("--token-file", "token")
    assert re.search(r"spokes +\d online", fleet("status", *viewer).out)
    assert fleet("spokes", "revoke", "alpha", *viewer).failed(1, "viewer")
    assert "revoke-spoke (refused)" in fleet("audit", "--actor", "wall").out
    listed = fleet("tokens").out
    assert "wall" in listed
    assert secret.strip() not in listed
    assert fleet("tokens", "revoke", "wall").status == 0
    assert fleet("status", *viewer).failed(1, "token")


def test_pages_are_followed_and_a_limit_says_what_it_left_out(fleet, monkeypatch):
    made = fleet("enrol", "--count", 7, "--label", "batch=a=b", "--json").json
    assert len({each["secret"] for each in made}) == 7
    monkeypatch.setattr(showing, "MOST_AT_ONCE", 2)
    listed = fleet("enrolments", "--json").json
    ours = [each["id"] for each in listed if each["labels"] == {"batch": "a=b"}]
    assert sorted(ours) == sorted(each["id"] for each in made)
    few = fleet("enrolments", "--limit", 3)
    assert len(few.out.splitlines()) == 1 + 3
    assert f"the first 3 of {len(listed)}" in few.err
    assert fleet("enrolments", "revoke", ours[0]).status == 0
    assert "revoked" in fleet("enrolments", "--search", ours[0]).out


def test_policies_are_tried_applied_run_and_deleted(fleet):
    Path("p.toml").write_text(POLICY)
    assert re.search(
        r"eu/nightly +created +2", fleet("policies", "apply", "p.toml", "--dry-run").out
    )
    assert fleet("policies", "--json").json == []
    assert fleet("policies", "apply", "p.toml").status == 0
    Path("shown.toml").write_text(fleet("policies", "show", "eu/nightly").out)
    assert "unchanged" in fleet("policies", "apply", "shown.toml").out
    Path("p.toml").write_text(POLICY.replace("26h", "2d").replace('"eu"', '"us"'))
    tried = fleet("policies", "apply", "p.toml", "--dry-run")
    assert re.search(r"changed +0 +select, objective", tried.out)
    assert "chooses no volume" in tried.err
    Path("p.toml").write_text(POLICY.replace("main", "mian"))
    assert "'mian' is not in the file" in fleet("policies", "apply", "p.toml", "--dry-run").err
    Path("p.toml").write_text(POLICY.replace("0 0 29 2 *", "nightly"))
    refused = fleet("policies", "apply", "p.toml")
    assert refused.failed(2, "p.toml: ")
    assert "eu/nightly" in refused.err
    assert "schedule" in refused.err
    ran = fleet("policies", "run", "eu/nightly", "--wait", "--json").json
    assert {job["volume_name"]: job["state"] for job in ran} == dict.fromkeys(
        ("alpha:db", "alpha:web"), "succeeded"
    )
    assert "would delete" in fleet("policies", "delete", "eu/nightly", "--dry-run").out
    assert "26h" in fleet("policies").out
    assert fleet("policies", "delete", "eu/nightly").status == 0
    assert fleet("policies", "show", "eu/nightly").failed(1, "no policy")


def test_a_volume_is_backed_up_restored_elsewhere_and_drilled(fleet):
    start = ("jobs", "start", "backup", "rbd:vms/db", "--repository", "main")
    assert fleet(*start).failed(2, "2 volumes are called rbd:vms/db")
    once = (*start, "--spoke", "alpha", "--id", "once", "--limit-upload", "20MiB/s")
    backup = fleet(*once, "--wait", "--json").json
    assert fleet(*once).out == "once\n"
    snapshot = backup["result"]["snapshot"]
    assert re.search(
        rf"snapshot +{snapshot}\n.*stages .*read=", fleet("jobs", "show", "once").out, re.S
    )
    where = ("--spoke", "beta", "--target", "rbd:vms/x", "--overwrite", "--path", "etc")
    task = fleet("jobs", "start", "restore", "alpha:db", *where, "--wait", "--json").json["task"]
    assert (task["repository"], task["snapshot"]) == ("shared", snapshot)
    assert (task["overwrite"], task["paths"]) == (True, ["etc"])
    assert "matched their hashes" in fleet("jobs", "start", "drill", backup["volume"], "--wait").out
    shown = fleet("volumes", "show", "alpha:db", "--json").json
    assert [job["kind"] for job in shown["jobs"][:3]] == ["drill", "restore", "backup"]
    assert "last drill" in fleet("volumes", "show", "rbd:vms/db", "--spoke", "alpha").out
    assert len(fleet("jobs", "--volume", "alpha:db", "--kind", "drill", "--json").json) == 1
    assert fleet("volumes", "show", "absent").failed(1, "has no volume absent")


def test_the_exit_status_of_a_wait_says_how_the_jobs_ended(fleet):
    backup = ("jobs", "start", "backup", "--repository", "main")
    failed = fleet(*backup, "alpha:broken", "--wait")
    assert (failed.status, "cannot open rbd:vms/broken" in failed.out) == (1, True)
    [problem] = fleet("problems", "--volume", "alpha:broken", "--json").json
    assert fleet("problems", "dismiss", problem["id"]).status == 0
    assert fleet("problems", "--volume", "alpha:broken") == (0, "", "nothing matches\n")
    verify = ("jobs", "start", "verify", "--spoke", "beta", "--repository", "shared", "--wait")
    assert fleet(*verify).status == 4
    assert "damaged" in fleet("problems").out
    slow = fleet(*backup, "alpha:slow").out.strip()
    assert fleet("jobs", "wait", slow, "--timeout", "0").failed(1, "nothing was cancelled")
    assert slow in fleet("jobs", "--state", "active").out
    assert fleet("jobs", "cancel", slow, "--wait")[:2] == (
        0,
        "backup of alpha:slow on alpha: cancelled\n",
    )
    assert fleet("jobs", "wait", slow).status == 1


def test_a_file_of_jobs_starts_whole_or_not_at_all(fleet):
    good = '[[job]]\nkind = "backup"\nvolume = "alpha:a/b?c#%"\nrepository = "main"\n'
    Path("jobs.toml").write_text(f'{good}[[job]]\nkind = "verify"\nread-data = "5%"\n')
    assert fleet("jobs", "submit", "jobs.toml").failed(2, "job 2")
    assert fleet("jobs", "--volume", "alpha:a/b?c#%", "--json").json == []
    Path("jobs.toml").write_text(
        f'{good}[[job]]\nkind = "prune"\nspoke = "beta"\nrepository = "shared"'
    )
    done = fleet("jobs", "submit", "jobs.toml", "--wait")
    assert (done.status, done.out.count("succeeded")) == (0, 2)


def test_spokes_and_repositories_are_limited_and_a_spoke_is_revoked(fleet):
    fleet("spokes", "set", "doomed", "--label", "a=b", "--max-jobs", 0)
    [spoke] = fleet("spokes", "--label", "a=b", "--json").json
    assert (spoke["name"], spoke["max_jobs"]) == ("doomed", 0)
    spoke = fleet("spokes", "set", "doomed", "--max-jobs", "off", "--json").json
    assert (spoke["labels"], spoke["max_jobs"]) == ({"a": "b"}, None)
    assert fleet("spokes", "set", "doomed", "--no-labels", "--json").json["labels"] == {}
    fleet("repositories", "set", "s3://offsite/all", "--max-jobs", 7)
    assert re.search(r"s3://offsite/all +3 +0 +7", fleet("repositories").out)
    assert "would revoke" in fleet("spokes", "revoke", "doomed", "--dry-run").out
    assert re.search(r"state +online", fleet("spokes", "show", "doomed").out)
    fleet("spokes", "revoke", "doomed")
    assert "doomed" in fleet("spokes", "--state", "revoked").out


def test_a_name_does_not_reach_the_terminal_as_a_code(fleet):
    listed = fleet("volumes", "--spoke", "beta").out
    assert r"beta:\x1b[2Jclear" in listed
    assert "\x1b" not in listed
