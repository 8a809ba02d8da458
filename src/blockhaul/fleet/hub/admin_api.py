"""The routes of `routes.py`. Each is one transaction, and who may call it is decided here."""

import functools
import logging
from collections.abc import Callable

import sqlalchemy as sa
from aiohttp import web

from blockhaul import __version__
from blockhaul.fleet.hub import (
    attempts,
    audit,
    enrolments,
    exchange,
    jobs,
    policies,
    problems,
    repositories,
    spokes,
    submitting,
    summary,
    ticks,
    tokens,
    volumes,
)
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.database import Database
from blockhaul.fleet.hub.lanes import Lane
from blockhaul.fleet.hub.refusals import ForbiddenError, UnavailableError
from blockhaul.fleet.hub.workflows import Workflows
from blockhaul.fleet.records import Identity
from blockhaul.fleet.routes import PREFIX, ROUTES, Route

# Each takes the transaction; the caller, unless it only reads; the path's id; and the request.
_OPERATIONS: dict[str, Callable[..., object]] = {
    "summary": summary.summary,
    "list-problems": problems.list_problems,
    "dismiss-problem": problems.dismiss_problem,
    "list-spokes": spokes.list_spokes,
    "get-spoke": spokes.get_spoke,
    "change-spoke": spokes.change_spoke,
    "revoke-spoke": spokes.revoke_spoke,
    "list-volumes": volumes.list_volumes,
    "get-volume": volumes.get_volume,
    "list-repositories": repositories.list_repositories,
    "change-repository": repositories.change_repository,
    "list-jobs": jobs.list_jobs,
    "start-job": submitting.start_job,
    "start-jobs": submitting.start_jobs,
    "get-job": jobs.get_job,
    "cancel-job": attempts.cancel_job,
    "list-policies": policies.list_policies,
    "apply-policies": policies.apply_policies,
    "get-policy": policies.get_policy,
    "delete-policy": policies.delete_policy,
    "run-policy": ticks.run_policy,
    "list-tokens": tokens.list_tokens,
    "create-token": tokens.create_token,
    "revoke-token": tokens.revoke_token,
    "list-enrolments": enrolments.list_enrolments,
    "create-enrolments": enrolments.create_enrolments,
    "revoke-enrolment": enrolments.revoke_enrolment,
    "list-audit": audit.list_audit,
}
_log = logging.getLogger(__name__)


class AdminApi:
    def __init__(self, database: Database, workflows: Workflows, lane: Lane) -> None:
        self._workflows, self._lane = workflows, lane
        self._changes = Lane(database, "changes", 2, most_waiting=1000)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.route(
                route.method,
                PREFIX + route.path.replace("{id}", "{id:[^/]+}"),  # a name may hold braces
                functools.partial(self._handle, route),
                name=route.name,
            )
            for route in ROUTES
        ]

    async def _handle(self, route: Route, request: web.Request) -> web.Response:
        token = await self._lane.read(tokens.authenticate, exchange.bearer(request))
        caller = Caller(token.name, request.remote or "", route.name)
        reads = route.method == "GET"
        if token.role != "admin" and (route.admin_only or not reads):
            if not reads:
                refusal = functools.partial(audit.record, allowed=False)
                await self._changes.write(refusal, caller, ascii(request.path)[1:-1])
            raise ForbiddenError(f"'{token.name}' is a viewer's token, and this needs an admin's")
        if route.name == "whoami":
            return exchange.reply(Identity(token.name, token.role, __version__))
        given: list[object] = [exchange.path_id(request)] if "{id}" in route.path else []
        operation = _OPERATIONS[route.name]
        if reads:
            given += [exchange.query(request, route.takes)] if route.takes else []
            return exchange.reply(await self._lane.read(operation, *given))
        given += [await exchange.body(request, route.takes)] if route.takes else []
        result = await self._changes.write(operation, caller, *given)
        if route.name in ("apply-policies", "delete-policy"):
            await self._changes.call(self._sync_schedules)
        return exchange.reply(result)

    def _sync_schedules(self) -> None:
        try:
            self._workflows.sync_schedules()
        except (UnavailableError, sa.exc.OperationalError):
            _log.warning("the policies are stored, and their schedules will follow")
