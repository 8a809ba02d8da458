"""From how an attempt ended to a report that the hub will take."""

from datetime import UTC, datetime

from msgspec.structs import replace

from blockhaul.fleet.protocol import Attempt, Report, Result
from blockhaul.fleet.spoke.engine import JobError
from blockhaul.runtime import errors
from blockhaul.runtime.backoff import INCURABLE
from blockhaul.runtime.text import fitted_text

_MOST_WARNINGS = 20


def success(attempt: Attempt, started: datetime, result: Result) -> Report:
    now = datetime.now(UTC)
    return Report(attempt.job, attempt.attempt, "succeeded", started, now, result=_fitted(result))


def cancellation(attempt: Attempt, started: datetime) -> Report:
    return Report(attempt.job, attempt.attempt, "cancelled", started, datetime.now(UTC))


def failure(attempt: Attempt, started: datetime, error: BaseException) -> Report:
    if not isinstance(error, JobError):
        error = JobError(
            message_of(error),
            retryable=not isinstance(error, INCURABLE),
            damaged=isinstance(error, errors.DamageError),
        )
    return Report(
        attempt.job,
        attempt.attempt,
        "failed",
        started,
        datetime.now(UTC),
        error=fitted_text(str(error)),
        retryable=error.retryable,
        damaged=error.damaged,
        result=error.result and _fitted(error.result),
    )


def message_of(error: BaseException) -> str:
    is_ours = isinstance(error, errors.BlockhaulError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def _fitted(result: Result) -> Result:
    warnings = [fitted_text(each) for each in result.warnings[:_MOST_WARNINGS]]
    if more := len(result.warnings) - len(warnings):
        warnings.append(f"and {more:,} more, in the spoke's log")
    tracking = {name: fitted_text(reason) for name, reason in result.tracking.items()}
    return replace(result, warnings=tuple(warnings), tracking=tracking)
