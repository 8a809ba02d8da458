"""Tokens, one-time tokens for spokes, and the audit log.

A new secret stands alone on stdout, so that it can go straight to a file.
"""

from argparse import Namespace

from blockhaul.cli.admin.showing import Columns, show_facts, show_list, show_outcome
from blockhaul.cli.output import say
from blockhaul.cli.reports import local_time
from blockhaul.fleet import records as r
from blockhaul.fleet.client import HubClient
from blockhaul.fleet.routes import AuditQuery, Listing
from blockhaul.runtime.units import counted

_TOKENS: Columns[r.Token] = {
    "ID": lambda token: token.id,
    "NAME": lambda token: token.name,
    "ROLE": lambda token: token.role,
    "CREATED": lambda token: token.created,
    "EXPIRES": lambda token: token.expires,
    "REVOKED": lambda token: token.revoked,
}
_ENROLMENTS: Columns[r.Enrolment] = {
    "ID": lambda enrolment: enrolment.id,
    "NAME": lambda enrolment: enrolment.name,
    "STATE": lambda enrolment: enrolment.state,
    "EXPIRES": lambda enrolment: enrolment.expires,
    "SPOKE": lambda enrolment: enrolment.spoke,
    "LABELS": lambda enrolment: enrolment.labels,
}
_AUDIT: Columns[r.AuditEntry] = {
    "TIME": lambda entry: entry.time,
    "ACTOR": lambda entry: entry.actor,
    "FROM": lambda entry: entry.address,
    "ACTION": lambda entry: entry.action + " (refused)" * (not entry.allowed),
    "SUBJECT": lambda entry: entry.subject,
    "DETAIL": lambda entry: entry.detail,
}


def whoami(hub: HubClient, arguments: Namespace) -> int:
    me: r.Identity = hub.call("whoami")
    facts = {"name": me.name, "role": me.role, "hub": hub.url, "version": me.version}
    return show_facts(arguments, me, facts)


def tokens_list(hub: HubClient, arguments: Namespace) -> int:
    return show_list(hub, arguments, "list-tokens", Listing, _TOKENS)


def tokens_create(hub: HubClient, arguments: Namespace) -> int:
    request = r.NewToken(arguments.name, arguments.role, arguments.valid_for)
    token: r.Token = hub.call("create-token", request=request)
    say(f"made the {token.role} token {token.name}; keep it, since it is not shown again")
    return show_outcome(arguments, token, token.secret or "")


def tokens_revoke(hub: HubClient, arguments: Namespace) -> int:
    hub.call("revoke-token", arguments.name)
    return show_outcome(arguments, {"revoked": arguments.name}, f"revoked {arguments.name}")


def enrol(hub: HubClient, arguments: Namespace) -> int:
    labels = dict(arguments.labels)
    request = r.NewEnrolments(arguments.name, labels, arguments.valid_for, arguments.count)
    made: list[r.Enrolment] = hub.call("create-enrolments", request=request).items
    say(f"made {counted(len(made), 'one-time token')}, valid until {local_time(made[0].expires)}")
    return show_outcome(arguments, made, *(each.secret or "" for each in made))


def enrolments_list(hub: HubClient, arguments: Namespace) -> int:
    return show_list(hub, arguments, "list-enrolments", Listing, _ENROLMENTS)


def enrolments_revoke(hub: HubClient, arguments: Namespace) -> int:
    hub.call("revoke-enrolment", arguments.id)
    return show_outcome(arguments, {"revoked": arguments.id}, f"revoked {arguments.id}")


def audit_list(hub: HubClient, arguments: Namespace) -> int:
    return show_list(hub, arguments, "list-audit", AuditQuery, _AUDIT)
