"""Policies: applying a file of them, and looking at those that the hub has."""

from argparse import Namespace

import msgspec

from blockhaul.cli.admin.files import read_tables, toml_lines
from blockhaul.cli.admin.jobs import show_submitted
from blockhaul.cli.admin.showing import Columns, print_records, print_rows, show_list, show_outcome
from blockhaul.cli.output import say
from blockhaul.cli.statuses import DONE
from blockhaul.fleet.client import HubClient
from blockhaul.fleet.policy import Policy
from blockhaul.fleet.records import Applied, ApplyPolicies, PolicyOutcome, PolicyStatus
from blockhaul.fleet.routes import Listing
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.units import counted

_COLUMNS: Columns[PolicyStatus] = {
    "NAME": lambda status: status.policy.name,
    "SCHEDULE": lambda status: status.policy.schedule,
    "TIME ZONE": lambda status: status.policy.time_zone,
    "REPOSITORY": lambda status: status.policy.repository,
    "OBJECTIVE": lambda status: status.policy.objective,
    "VOLUMES": lambda status: status.volumes,
    "NEXT RUN": lambda status: "paused" if status.policy.paused else status.next_run,
}


def policies_list(hub: HubClient, arguments: Namespace) -> int:
    return show_list(hub, arguments, "list-policies", Listing, _COLUMNS)


def policies_show(hub: HubClient, arguments: Namespace) -> int:
    status: PolicyStatus = hub.call("get-policy", arguments.name)
    return show_outcome(arguments, status, *toml_lines("policy", status.policy))


def policies_apply(hub: HubClient, arguments: Namespace) -> int:
    policies = tuple(read_tables(arguments.file, "policy", Policy))
    before = {status.policy.name: status.policy for status in hub.items("list-policies")}
    request = ApplyPolicies(policies, arguments.delete_others, arguments.dry_run)
    try:
        applied: Applied = hub.call("apply-policies", request=request)
    except UsageError as error:
        raise UsageError(f"{arguments.file}: {error}") from None
    if arguments.json:
        print_records({"policies": applied.policies, "dry_run": arguments.dry_run})
    else:
        changes = {new.name: _changed_keys(before.get(new.name, new), new) for new in policies}
        columns: Columns[PolicyOutcome] = {
            "POLICY": lambda each: each.name,
            "WOULD BE" if arguments.dry_run else "OUTCOME": lambda each: each.outcome,
            "VOLUMES": lambda each: each.volumes,
            "CHANGED KEYS": lambda each: changes.get(each.name),
        }
        print_rows(applied.policies, columns)
    for each in applied.policies:
        if not each.volumes and each.outcome != "deleted":
            say(f"warning: {each.name} chooses no volume yet; check its `select`")
        for warning in each.warnings:
            say(f"warning: in {each.name}, {warning}")
    return DONE


def _changed_keys(old: Policy, new: Policy) -> list[str]:
    fields = msgspec.structs.fields(Policy)
    return [
        each.encode_name for each in fields if getattr(old, each.name) != getattr(new, each.name)
    ]


def policies_run(hub: HubClient, arguments: Namespace) -> int:
    return show_submitted(hub, arguments, hub.call("run-policy", arguments.name).ids)


def policies_delete(hub: HubClient, arguments: Namespace) -> int:
    status: PolicyStatus = hub.call("get-policy", arguments.name)
    if not arguments.dry_run:
        hub.call("delete-policy", status.id)
    verb = "would delete" if arguments.dry_run else "deleted"
    line = f"{verb} {status.policy.name}, the policy of {counted(status.volumes, 'volume')}"
    return show_outcome(arguments, {"deleted": status.id, "dry_run": arguments.dry_run}, line)
