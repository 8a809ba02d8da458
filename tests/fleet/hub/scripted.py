"""A spoke that says what a test tells it to, in plain JSON and with none of the hub's code."""

import os
import secrets
from datetime import UTC, datetime

from tests.support.hub import eventually

PROOF = {"members": [{"name": "disk", "size": 4096, "root": "ab" * 32}], "bytes": 4096}


def unique(prefix):
    return f"{prefix}-{os.urandom(4).hex()}"


def now():
    return datetime.now(UTC).isoformat()


class ScriptedSpoke:
    """It has the repositories `main` and `offsite`, which are its own unless it is told where."""

    def __init__(self, hub, name=None, sources=("a",), *, main=None, enrolment=None, **inventory):
        self.hub, self.name = hub, name or unique("spoke")
        self.credential, self.session = secrets.token_urlsafe(32), unique("session")
        asked = {"credential": self.credential, "name": self.name}
        status, reply = self.send("enrol", asked, enrolment or hub.enrolment())
        assert status == 200, reply
        self.id, self.main = reply["spoke"], main or unique("s3://main/")
        places = {"main": self.main, "offsite": unique("s3://offsite/")}
        repositories = [{"name": name, "location": place} for name, place in places.items()]
        self.inventory = {"slots": 4, "repositories": repositories}
        self.discover(sources, **inventory)

    def send(self, route, message, token=None):
        return self.hub.request(
            "POST", f"/spoke/v1/{route}", message, token=token or self.credential
        )

    def discover(self, sources, **inventory):
        found = [each if isinstance(each, dict) else {"source": each} for each in sources]
        found = [{"name": f"{self.name}:{each['source']}"} | each for each in found]
        self.inventory |= inventory
        said = self.inventory | {"session": self.session, "sources": found}
        assert self.send("inventory", said) == (204, "")

    def poll(self, *held, free=4, wait=0):
        holding = [
            {k: each[k] for k in ("job", "attempt", "progress") if k in each} for each in held
        ]
        asked = {"session": self.session, "free": free, "held": holding, "wait": wait}
        status, reply = self.send("poll", asked)
        assert status == 200, reply
        return reply

    def take(self, *held):
        """Waits for one order."""
        return eventually(lambda: self.poll(*held, free=1, wait=5)["orders"])[0]

    def report(self, order, state="succeeded", **fields):
        """Returns whether it counted."""
        snapshot = os.urandom(16).hex()
        proof = PROOF | {"snapshot": snapshot, "time": now()}
        result = {"backup": {"snapshot": snapshot}, "drill": {"proof": proof}}
        report = {"job": order["job"], "attempt": order["attempt"], "state": state}
        report |= {"started": now(), "finished": now()}
        if state == "succeeded":
            report["result"] = result.get(order["task"]["kind"], {})
        status, reply = self.send("report", report | fields)
        assert status == 200, reply
        return reply["counted"]

    def start(self, kind="backup", source="a", **fields):
        """As an admin would. Returns the job's id."""
        asked = {"kind": kind, "spoke": self.id, "source": source, "repository": "main"}
        return self.hub.call("POST", "/jobs", asked | fields)["id"]

    def back_up(self, source="a", **fields):
        """Returns the snapshot's id."""
        job = self.start(source=source, **fields)
        assert self.report(self.take())
        return self.job(job)["result"]["snapshot"]

    def job(self, job):
        return self.hub.call("GET", f"/jobs/{job}")

    def ended(self, job):
        return eventually(lambda: (found := self.job(job))["finished"] and found)

    def listed(self, what, query=""):
        return self.hub.call("GET", f"/{what}?spoke={self.id}&{query}")["items"]

    def volume(self, source="a"):
        return next(each for each in self.listed("volumes") if each["source"] == source)

    def policy(self, **fields):
        """One that chooses this spoke only, and by default is not due for years."""
        policy = {"name": unique("policy"), "repository": "main", "schedule": "0 0 29 2 *"}
        policy |= fields | {"select": {"spokes": [self.name]} | fields.get("select", {})}
        self.hub.call("POST", "/policies", {"policies": [policy]})
        return policy["name"]
