"""Three real spokes, a real hub behind TLS, and MinIO."""

import contextlib
import random
import ssl
import subprocess
import sys

import pytest
import trustme

from blockhaul import KeyFile, Repository
from tests.support.hub import eventually, running_hub
from tests.support.minio import ACCESS_KEY, SECRET_KEY

FILE = """
hub = "{hub}"
ca-file = "../ca.pem"
token-file = "token"
state = "state"

[repositories.main]
location = "{location}"
key-file = "../key"
s3 = {{ endpoint = "{endpoint}", credentials-file = "../credentials" }}

[[sources]]
match = "*.img"
labels = {{ tier = "gold" }}

[[targets]]
match = "restored/*"

[commands]
hold = "echo >> held; until [ -e go ]; do sleep 0.05; done"
"""


class Machine:
    def __init__(self, folder, hub, **settings):
        self.name, self.folder = folder.name, folder
        (folder / "restored").mkdir(parents=True)
        (folder / "go").touch()
        (folder / "token").write_text(hub.enrolment(name=self.name))
        (folder / "spoke.toml").write_text(FILE.format(hub=hub.url, **settings))
        self.disk = folder / "disk.img"
        self.disk.write_bytes(random.Random(self.name).randbytes(1 << 20))
        self.start()

    def start(self):
        command = [sys.executable, "-m", "blockhaul", "spoke", "--config", "spoke.toml"]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return (self.folder / "log").read_text()


@pytest.mark.slow
def test_three_spokes_back_up_on_schedule_restore_for_each_other_and_drill(
    tmp_path, minio, s3_location, monkeypatch
):
    authority, trust = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(trust)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    chain = tmp_path / "hub.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(chain)
    keys = f"[default]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n"
    (tmp_path / "credentials").write_text(keys)

    def ended(job):
        return eventually(
            lambda: (now := hub.call("GET", f"/jobs/{job['id']}"))["finished"] and now
        )

    def carry_out(kind, **asked):
        return ended(hub.call("POST", "/jobs", {"kind": kind, **asked}))

    def volumes():
        return {each["spoke_name"]: each for each in hub.call("GET", "/volumes")["items"]}

    with contextlib.ExitStack() as stack:
        key = KeyFile.generate(tmp_path / "key")
        repository = stack.enter_context(Repository.create(s3_location, key))
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the spokes' files have the right one")
        tls = ("--tls-cert", chain, "--tls-key", chain)
        hub = stack.enter_context(running_hub(tmp_path / "hub", *tls, tls=trust))
        machines = []
        for name in "abc":
            settings = {"location": s3_location, "endpoint": minio.endpoint}
            machines.append(machine := Machine(tmp_path / name, hub, **settings))
            stack.callback(machine.kill)
            stack.callback((machine.folder / "go").touch)
            stack.callback(lambda machine=machine: print(machine.log()))
        a, b, c = machines

        # On schedule.
        policy = {"name": "often", "repository": "main", "schedule": "*/2 * * * * *"}
        policy |= {"select": {"labels": {"tier": "gold"}}, "pre-command": "hold"}
        hub.call("POST", "/policies", {"policies": [policy]})
        eventually(lambda: sum(bool(each["last_snapshot"]) for each in volumes().values()) == 3)
        hub.call("POST", "/policies", {"policies": [policy | {"paused": True}]})
        eventually(lambda: not hub.call("GET", "/jobs?state=active")["items"])
        assert {each["requested_by"] for each in hub.call("GET", "/jobs")["items"]} == {"schedule"}
        names = {each.name for each in repository.snapshots()}
        assert names == {f"{each.name}:{each.disk}" for each in machines}
        of_a, of_c = volumes()["a"]["id"], volumes()["c"]["id"]

        # One restores another's volume, and only where its file says.
        target = b.folder / "restored/from-a.img"
        restored = carry_out("restore", volume=of_a, spoke="b", target=str(target))
        assert (restored["state"], target.read_bytes()) == ("succeeded", a.disk.read_bytes())
        refused = carry_out("restore", volume=of_a, spoke="b", target=f"{target.parent}/../x")
        assert (refused["state"], refused["attempt"]) == ("failed", 1)

        # A backup ends while the hub is dead, and then its spoke dies too.
        (c.folder / "go").unlink()
        (c.folder / "held").unlink()
        job = hub.call("POST", "/jobs", {"kind": "backup", "volume": of_c, "id": "outage"})
        eventually((c.folder / "held").exists)
        hub.kill()
        (c.folder / "go").touch()
        eventually(lambda: "cannot report" in c.log().partition("job outage succeeded")[2])
        c.kill()
        c.start()
        hub.start()
        (made,) = (each for each in repository.snapshots() if "job:outage" in each.tags)
        assert ended(job)["result"]["snapshot"] == made.id

        # A drill proves a snapshot, and then catches one flipped bit in a pack.
        proof = carry_out("drill", volume=of_a)["result"]["proof"]
        assert (proof["snapshot"], proof["bytes"]) == (volumes()["a"]["last_snapshot"], 1 << 20)
        client, bucket = minio.client(), s3_location.split("/")[2]
        for pack in client.list_objects_v2(Bucket=bucket, Prefix="prefix/data/")["Contents"]:
            content = bytearray(client.get_object(Bucket=bucket, Key=pack["Key"])["Body"].read())
            content[len(content) // 3] ^= 1
            client.put_object(Bucket=bucket, Key=pack["Key"], Body=bytes(content))
        drilled = carry_out("drill", volume=of_a)
        assert (drilled["state"], drilled["damaged"]) == ("failed", True)
        assert volumes()["a"]["state"] == "damaged"

        hub.call("DELETE", "/spokes/b")
        a.process.terminate()
        assert (a.process.wait(60), b.process.wait(80)) == (0, 1)
        stored = b"".join(each.read_bytes() for each in hub.folder.rglob("*") if each.is_file())
        for secret in key.material, SECRET_KEY.encode(), b"until [ -e go ]":
            assert secret not in stored
            assert all(secret.decode() not in each.log() for each in machines)
