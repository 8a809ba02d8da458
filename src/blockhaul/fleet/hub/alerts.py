"""Events for the webhook. Each is queued by the transaction that finds its cause."""

import logging

import aiohttp

from blockhaul import __version__
from blockhaul.fleet.hub.columns import encoded, moment, new_id
from blockhaul.fleet.hub.problems import Subject
from blockhaul.fleet.hub.transaction import Transaction
from blockhaul.fleet.records import Event, EventKind
from blockhaul.runtime.text import fitted_text

QUEUE, WORKFLOW = "alerts", "alert"
_HEADERS = {"Content-Type": "application/json", "User-Agent": f"blockhaul/{__version__}"}
_log = logging.getLogger(__name__)


def send(tx: Transaction, kind: EventKind, about: Subject, text: str) -> None:
    if tx.settings.webhook:
        event = Event(
            id=new_id(),
            event=kind,
            time=moment(tx.now),
            text=fitted_text(f"{about.spoke_name}: {text}"),
            spoke_name=about.spoke_name,
            volume_name=about.volume_name,
            policy=about.policy,
            job=about.job,
        )
        tx.start_workflow({"queue_name": QUEUE, "workflow_name": WORKFLOW}, encoded(event))


async def deliver(url: str, event: str) -> bool:
    """The URL may hold a secret, and so may an error's text. Neither is logged."""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(15), trust_env=True) as session,
            session.post(url, data=event, headers=_HEADERS, allow_redirects=False) as reply,
        ):
            if 200 <= reply.status < 300:
                return True
            reason = f"status {reply.status}"
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        reason = type(error).__name__
    _log.warning("the webhook did not take an event: %s", reason)
    return False
