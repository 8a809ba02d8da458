"""The routes of the admin API. The hub serves this table, and makes its OpenAPI document from it.

A request carries `Authorization: Bearer TOKEN`, and a viewer's token can only GET. A refusal has
the body `protocol.Refusal`. Where a spoke or a policy is asked for, its id or its name will do.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from blockhaul.fleet import records as r
from blockhaul.fleet.protocol import Kind, Name, Text

PREFIX = "/api/v1"


class Listing(r.Request, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=r.MOST_AT_ONCE)] = 100
    cursor: str | None = None  # longer than the `Text` that it may hold
    q: Text | None = None
    """Part of a name, in either case."""


class ProblemQuery(Listing, frozen=True):
    kind: r.ProblemKind | None = None
    spoke: Name | None = None
    volume: Name | None = None


class SpokeQuery(Listing, frozen=True):
    state: r.SpokeState | None = None
    label: Text | None = None
    """KEY=VALUE"""


class VolumeQuery(Listing, frozen=True):
    state: r.VolumeState | None = None
    spoke: Name | None = None
    policy: Name | None = None
    label: Text | None = None


class JobQuery(Listing, frozen=True):
    state: r.JobState | Literal["active", "ended"] | None = None
    kind: Kind | None = None
    spoke: Name | None = None
    volume: Name | None = None
    policy: Name | None = None


class AuditQuery(Listing, frozen=True):
    actor: Name | None = None
    action: Name | None = None


@dataclass(frozen=True)
class Route:
    name: str
    method: Literal["GET", "POST", "PATCH", "DELETE"]
    path: str
    summary: str
    reply: Any = None
    """The status is 200, or 204 where there is none."""
    takes: Any = None
    """The query of a GET, and else the body."""
    admin_only: bool = False
    """For a GET. All else needs an admin anyway."""


# fmt: off
ROUTES = (
    Route("whoami", "GET", "/whoami", "The token's name and role", r.Identity),
    Route("summary", "GET", "/summary", "The fleet in numbers", r.Summary),
    Route("list-problems", "GET", "/problems", "What needs attention, worst and oldest first",
          r.Page[r.Problem], ProblemQuery),
    Route("dismiss-problem", "DELETE", "/problems/{id}",
          "Dismiss a failure, a damage or a vanished volume"),
    Route("list-spokes", "GET", "/spokes", "Spokes, by name", r.Page[r.Spoke], SpokeQuery),
    Route("get-spoke", "GET", "/spokes/{id}", "One spoke", r.Spoke),
    Route("change-spoke", "PATCH", "/spokes/{id}", "Set its labels or its limit",
          r.Spoke, r.SpokeChange),
    Route("revoke-spoke", "DELETE", "/spokes/{id}", "Shut it out, and cancel its jobs"),
    Route("list-volumes", "GET", "/volumes", "Volumes, by name", r.Page[r.Volume], VolumeQuery),
    Route("get-volume", "GET", "/volumes/{id}", "One volume", r.Volume),
    Route("list-repositories", "GET", "/repositories", "Repositories, by location",
          r.Page[r.SharedRepository], Listing),
    Route("change-repository", "PATCH", "/repositories/{id}", "Limit its jobs, over all spokes",
          r.SharedRepository, r.RepositoryChange),
    Route("list-jobs", "GET", "/jobs", "Jobs, newest first", r.Page[r.Job], JobQuery),
    Route("start-job", "POST", "/jobs", "Start a job", r.Job, r.NewJob),
    Route("start-jobs", "POST", "/job-batches", "Start many jobs", r.Submitted, r.NewJobs),
    Route("get-job", "GET", "/jobs/{id}", "One job", r.Job),
    Route("cancel-job", "POST", "/jobs/{id}/cancel", "Cancel a job", r.Job),
    Route("list-policies", "GET", "/policies", "Policies, by name",
          r.Page[r.PolicyStatus], Listing),
    Route("apply-policies", "POST", "/policies", "Create or change policies",
          r.Applied, r.ApplyPolicies),
    Route("get-policy", "GET", "/policies/{id}", "One policy", r.PolicyStatus),
    Route("delete-policy", "DELETE", "/policies/{id}", "Delete a policy; its snapshots stay"),
    Route("run-policy", "POST", "/policies/{id}/run", "Back up its volumes now", r.Submitted),
    Route("list-tokens", "GET", "/tokens", "Admins' and viewers' tokens",
          r.Page[r.Token], Listing, admin_only=True),
    Route("create-token", "POST", "/tokens", "Make a token", r.Token, r.NewToken),
    Route("revoke-token", "DELETE", "/tokens/{id}", "Revoke a token, by its id or name"),
    Route("list-enrolments", "GET", "/enrolments", "One-time tokens for spokes, newest first",
          r.Page[r.Enrolment], Listing, admin_only=True),
    Route("create-enrolments", "POST", "/enrolments", "Make one-time tokens for spokes",
          r.Enrolments, r.NewEnrolments),
    Route("revoke-enrolment", "DELETE", "/enrolments/{id}", "Revoke a one-time token"),
    Route("list-audit", "GET", "/audit", "Who changed what, newest first",
          r.Page[r.AuditEntry], AuditQuery, admin_only=True),
)
# fmt: on
