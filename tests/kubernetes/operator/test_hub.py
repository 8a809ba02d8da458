"""The operator as a spoke of a real hub."""

import os
import random

import pytest

from tests.kubernetes.operator.rig import MIB, task_of, wait_for
from tests.support.hub import running_hub

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]


def test_a_hub_backs_up_restores_and_prunes_only_where_it_may(operator, tenants, cluster, tmp_path):
    home, hidden, content = tenants(), tenants(), random.Random(4).randbytes(4 * MIB)
    home.connect(prune={"grace": "30d"}).claim("disk", content, labels={"tier": "gold"})
    hidden.claim("disk", storageClassName="hollow")
    with running_hub(tmp_path / "hub") as hub:
        (tmp_path / "token").write_text(hub.enrolment() + "\r\n")
        (tmp_path / "credential").write_text(os.urandom(32).hex() + "\n")
        (tmp_path / "spoke.toml").write_text(
            f'hub = "{hub.url}"\nnamespaces = ["{home.name}"]\n'
            'targets = [{match = "pvc:*/copy*"}]\n'
        )
        options = "--spoke-config", str(tmp_path / "spoke.toml")
        operator.start(*options)
        [volume] = wait_for(lambda: hub.call("GET", "/volumes")["items"], "the inventory")
        assert volume["name"] == f"pvc:east/{home.name}/disk"
        policy = {"name": "gold", "repository": f"{home.name}/main", "schedule": "@yearly"}
        policy |= {"select": {"labels": {"tier": "gold"}}, "keep": {"last": 1}}
        hub.call("POST", "/policies", {"policies": [policy]})

        def start(kind, **job):
            return hub.call("POST", "/jobs", {"kind": kind, "retry": {"attempts": 1}, **job})["id"]

        def end_of(job, state="succeeded"):
            wait_for(lambda: hub.call("GET", f"/jobs/{job}")["finished"], "a job")
            ended = hub.call("GET", f"/jobs/{job}")
            assert ended["state"] == state, ended
            return ended

        job = start("backup", volume=volume["id"], retry={"attempts": 3, "backoff": "1s"})
        [backup] = wait_for(lambda: home.names("Backup"), "the hub's Backup")
        operator.kill()
        operator.start(*options)
        [item] = home.ended("Backup", backup)["items"]
        assert end_of(job)["result"]["snapshot"] == item["snapshot"]
        assert home.names("Backup") == [backup]

        tasks = []
        cluster.kubelet.pretend = lambda pod, stopped: tasks.append(task_of(cluster.api, pod))
        restore = start("restore", volume=volume["id"], target=f"pvc:{home.name}/copy")
        prune = start("prune", spoke="east", policy="gold")
        for refused, cause in [
            ({"target": f"pvc:{hidden.name}/copy"}, "its own namespace"),
            ({"target": f"pvc:{home.name}/disk"}, "allows no restore"),
            ({"target": f"pvc:{home.name}/copy-2", "overwrite": True}, "nothing overwrite"),
        ]:
            assert (
                cause in end_of(start("restore", volume=volume["id"], **refused), "failed")["error"]
            )
        end_of(restore)
        assert home.read("copy") == content
        wait_for(lambda: not home.names("Restore"), "the hub's Restore to go")
        assert end_of(prune)["result"]["snapshots"] == 0
        assert [each["grace"] for each in tasks if each.get("kind") == "prune"] == [30 * 86400]
        home.assert_tidy(["copy", "disk"], bases=["disk"])
