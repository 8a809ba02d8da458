"""The hub's transactions with no server and no workflow engine, on a clock that a test sets."""

from datetime import datetime
from types import SimpleNamespace

import msgspec

from blockhaul.fleet import protocol, records, routes
from blockhaul.fleet.hub import (
    attempts,
    coverage,
    dispatch,
    enrolments,
    history,
    inventory,
    jobs,
    migrations,
    policies,
    problems,
    reports,
    spokes,
    submitting,
    ticks,
    transaction,
    volumes,
)
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.columns import derived_id, digest, moment
from blockhaul.fleet.hub.database import Database
from blockhaul.fleet.hub.metrics import Metrics
from blockhaul.fleet.hub.settings import Settings

ADMIN = Caller("admin", "", "test")


class Desk:
    def __init__(self, monkeypatch, **settings):
        self.set_clock("2030-06-01 12:00Z")
        monkeypatch.setattr(transaction, "time", SimpleNamespace(time=lambda: self.now))
        self.database = Database(Settings(**settings), Metrics())
        self.write, self.read = self.database.write, self.database.read
        self.write(migrations.migrate, migrations.scripts())

    def set_clock(self, text):
        self.now = datetime.fromisoformat(text).timestamp()

    def enrol(self, name, sources="a", **said):
        (token,) = self.write(enrolments.create_enrolments, ADMIN, records.NewEnrolments()).items
        self.write(enrolments.enrol, token.secret, protocol.Enrol(name * 32, name), "")
        self.discover(name, sources, **said)

    def discover(self, name, sources, *, main="s3://main", **said):
        found = [each if isinstance(each, dict) else {"source": each} for each in sources]
        found = [{"name": f"{name}:{each['source']}"} | each for each in found]
        places = [{"name": "main", "location": main}, {"name": "far", "location": f"{name}:/far"}]
        said = {"session": "s", "slots": 8, "sources": found, "repositories": places} | said
        said = msgspec.convert(said, protocol.Inventory)
        self.write(inventory.take_inventory, digest(name * 32), said)

    def apply(self, *, dry_run=False, delete_others=False, **fields):
        policy = {"name": "nightly", "repository": "main", "schedule": "0 2 * * *"}
        policy |= {key.replace("_", "-"): value for key, value in fields.items()}
        asked = {"policies": [policy], "dry_run": dry_run, "delete_others": delete_others}
        asked = msgspec.convert(asked, records.ApplyPolicies)
        applied = self.write(policies.apply_policies, ADMIN, asked).policies
        return [(each.name, each.outcome, each.volumes, *each.warnings) for each in applied]

    def tick(self, kind="backup", ago=0, meanwhile=lambda: None):
        policy = derived_id("policy", "nightly")
        for batch in self.read(ticks.batches_of_tick, policy, kind, self.now - ago):
            meanwhile()
            self.write(ticks.add_batch, batch)

    def run(self):
        return self.write(ticks.run_policy, ADMIN, "nightly").ids

    def start(self, spoke, kind="backup", **fields):
        asked = {"kind": kind, "spoke": spoke, "source": "a", "repository": "main"} | fields
        return self.write(submitting.start_job, ADMIN, msgspec.convert(asked, records.NewJob)).id

    def poll(self, spoke, *held):
        poll = protocol.Poll("s", 8, tuple(protocol.Held(each.job, each.attempt) for each in held))
        return self.write(dispatch.look, digest(spoke * 32), poll, True).orders

    def report(self, spoke, order, state="succeeded", **fields):
        time, fields = moment(self.now), {"result": protocol.Result(f"of-{order.job}")} | fields
        report = protocol.Report(order.job, order.attempt, state, time, time, **fields)
        return self.write(reports.take_report, digest(spoke * 32), report).counted

    def work(self, spoke):
        """Returns the tasks that it did."""
        orders = self.poll(spoke)
        for order in orders:
            assert self.report(spoke, order)
        return [order.task for order in orders]

    def decide(self, job):
        return self.write(attempts.decide, job)

    def note_silence(self):
        self.write(spokes.note_silence)

    def note_missed_objectives(self):
        self.write(coverage.note_missed_objectives)

    def drop_old(self):
        self.write(history.drop_old)

    def revoke(self, spoke):
        self.write(spokes.revoke_spoke, ADMIN, spoke)

    def job(self, job):
        return self.read(jobs.get_job, job)

    def jobs(self, **query):
        return self.read(jobs.list_jobs, routes.JobQuery(**query)).items

    def states(self):
        listed = self.read(volumes.list_volumes, routes.VolumeQuery()).items
        return {volume.name: volume.state for volume in listed}

    def problems(self):
        listed = self.read(problems.list_problems, routes.ProblemQuery()).items
        return [(each.kind, each.volume_name or each.spoke_name) for each in listed]

    def dismiss(self, volume):
        (problem,) = self.read(problems.list_problems, routes.ProblemQuery(q=volume)).items
        self.write(problems.dismiss_problem, ADMIN, problem.id)

    def count(self, table):
        return self.read(lambda tx: tx.value(f"SELECT count(*) FROM {table}"))
