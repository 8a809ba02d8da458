import os
import re
import subprocess
import sys

import pytest

from tests.fleet.hub.scripted import ScriptedSpoke
from tests.support.hub import running_hub

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hub")]

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"
EXAMPLES = os.environ.get("HUB_FUZZ_EXAMPLES", "3")

# Most requests must name things that exist, or they would all end at "not found".
CONFIG = """
headers = {{ Authorization = "Bearer {token}" }}

[dictionaries]
spokes.values = ["{spoke}"]
volumes.values = ["{volume}"]
repositories.values = ["main", "offsite"]
jobs.values = ["{job}"]
sessions.values = ["{session}"]
schedules.values = ["0 2 * * *", "@weekly"]
ids.values = ["{volume}", "{job}", "{policy}"]

[parameters]
"path.id" = {{ dictionary = "ids", probability = 0.3 }}
"body.job" = {{ dictionary = "jobs", probability = 0.7 }}
"body.session" = {{ dictionary = "sessions", probability = 0.7 }}
"body.repository" = {{ dictionary = "repositories", probability = 0.7 }}
"body.policies[*].schedule" = {{ dictionary = "schedules", probability = 0.7 }}
"body.spoke" = {{ dictionary = "spokes", probability = 0.7 }}
"body.volume" = {{ dictionary = "volumes", probability = 0.7 }}

[[operations]]
include-tag = "spoke"
headers = {{ Authorization = "Bearer {credential}" }}

[[operations]]
include-operation-id = "enrol"
headers = {{ Authorization = "Bearer {enrolment}" }}

# Or it would shut itself out, and all that follows would be refused.
[[operations]]
include-operation-id = ["revoke-token", "revoke-spoke"]
parameters = {{ "path.id" = "spare" }}
"""


def test_schemathesis_finds_no_server_error(tmp_path, postgres, password_options):
    """On PostgreSQL, which refuses more than SQLite does."""
    options = ["--lost-after", "1s", *password_options]  # so that no poll waits long
    with running_hub(tmp_path, *options, database=postgres.new_database()) as hub:
        spoke, fuzzed = ScriptedSpoke(hub), ScriptedSpoke(hub)
        ScriptedSpoke(hub, "spare")
        hub.call("POST", "/tokens", {"name": "spare", "role": "admin"})
        spoke.back_up()
        policy, job = spoke.policy(objective="1s"), fuzzed.start(retry={"attempts": 100})
        fuzzed.take()
        known = {"spoke": spoke.id, "volume": spoke.volume()["id"], "enrolment": hub.enrolment()}
        known |= {"policy": policy, "job": job, "session": fuzzed.session}
        config = CONFIG.format(token=hub.token, credential=fuzzed.credential, **known)
        (tmp_path / "schemathesis.toml").write_text(config)
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{hub.url}/openapi.json"]
        command += ["--checks", f"{CHECKS},response_schema_conformance", "--seed", "1"]
        command += ["--phases", os.environ.get("HUB_FUZZ_PHASES", "fuzzing")]
        command += ["--generation-database", "none"]
        command += ["--max-examples", EXAMPLES, "--suppress-health-check", "all", "--no-color"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        print(run.stdout, run.stderr, hub.log())
        assert run.returncode == 0
        assert "Traceback" not in hub.log()
        assert hub.call("GET", "/whoami")["name"] == "admin"
        assert fuzzed.send("poll", {"session": "new", "free": 0})[0] == 200
        served = re.findall(r'route="(.*)",status="20[04]"', hub.request("GET", "/metrics")[1])
        assert len(served) >= 18, "most requests were refused before they reached anything"
