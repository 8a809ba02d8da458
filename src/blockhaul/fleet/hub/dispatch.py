"""One look at the database on behalf of a poll: what the spoke should start, and what stop."""

from dataclasses import dataclass, field

import msgspec

from blockhaul.fleet.hub import attempts, repositories
from blockhaul.fleet.hub.columns import derived_id, encoded
from blockhaul.fleet.hub.jobs import decode_task, decode_terms
from blockhaul.fleet.hub.lookup import unknown_spoke
from blockhaul.fleet.hub.spokes import check_session, note_contact
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.protocol import Attempt, Held, Order, Orders, Poll

# A repository takes one backup of a source at a time, so a second would only fail.
_NEXT = """SELECT *, EXISTS (SELECT 1 FROM repositories r
        WHERE r.id IN (j.repository, j.destination) AND max_jobs IS NOT NULL) AS limited
    FROM jobs j WHERE spoke = ? AND state = 'queued' AND not_before IS NOT NULL
        AND NOT id = ANY(?) AND NOT (kind = 'backup' AND coalesce(volume, '') = ANY(?))
        AND NOT coalesce(repository, '') = ANY(?) AND NOT coalesce(destination, '') = ANY(?)
    ORDER BY not_before > ?, CASE WHEN not_before <= ? THEN priority END, not_before, serial
    LIMIT 1"""


@dataclass
class Answer:
    spoke: str
    orders: list[Order] = field(default_factory=list)
    cancel: list[Attempt] = field(default_factory=list)
    send_inventory: bool = False
    is_news: bool = False
    """False if the spoke has been sent all this before."""
    next_due: float | None = None
    """When the first of the jobs that are held back may start."""

    def message(self) -> Orders:
        orders = tuple(msgspec.Raw(msgspec.json.encode(order)) for order in self.orders)
        return Orders(orders, tuple(self.cancel), self.send_inventory)


def look(tx: Transaction, credential: str, poll: Poll, is_fresh: bool) -> Answer:
    """A poll that has waited is no sign of life, and its account of what is held may be old."""
    if is_fresh and not poll.held and (idle := _note_idle(tx, credential, poll.session)):
        return Answer(idle)
    if is_fresh:
        spoke = note_contact(tx, credential)
    elif not (spoke := tx.one("SELECT * FROM spokes WHERE credential = ? FOR UPDATE", credential)):
        raise unknown_spoke()
    check_session(spoke, poll.session)
    if poll.session != spoke.session:
        return Answer(spoke.id, send_inventory=True, is_news=True)
    # Not at its inventory, which a paused replica may deliver long after that process has ended.
    if poll.session != spoke.polling_session:
        sessions = {"polling_session": poll.session, "displaced_session": spoke.polling_session}
        tx.update("spokes", spoke.id, **sessions)
    answer, held = Answer(spoke.id), {each.job: each for each in poll.held}
    running = []
    for job in _jobs_in_hand(tx, spoke.id, list(held)):
        if job.id in held:
            runs = _follow(tx, job, held[job.id], answer, is_fresh)
        elif runs := not job.cancelling:
            answer.orders.append(_order(job, job.attempt))  # a reply was lost, or it has restarted
        else:
            attempts.end(tx, job, "cancelled")
        if runs:
            running.append(job)
    del answer.orders[poll.free :]
    most = spoke.slots if spoke.max_jobs is None else min(spoke.slots, spoke.max_jobs)
    if is_fresh or spoke.state == "online":
        room = min(poll.free - len(answer.orders), most - len(running))
        _hand_out(tx, answer, room, list(held), running)
    return answer


def _note_idle(tx: Transaction, credential: str, session: str) -> str | None:
    """Most polls find nothing. That takes one statement, and need not wait for the disk."""
    has = "EXISTS (SELECT 1 FROM jobs WHERE spoke = spokes.id AND state = '{}')"
    hasty = ", set_config('synchronous_commit', 'off', true)" * tx.is_postgres
    spoke: str | None = tx.value(
        f"""UPDATE spokes SET last_seen = ?
        WHERE credential = ? AND state = 'online' AND session = ? AND polling_session = session
            AND NOT {has.format("queued")} AND NOT {has.format("running")}
        RETURNING id{hasty}""",
        *(tx.now, credential, session),
    )
    return spoke


def _jobs_in_hand(tx: Transaction, spoke: str, held: list[str]) -> list[Row]:
    jobs = tx.all("SELECT * FROM jobs WHERE spoke = ? AND state = 'running' ORDER BY serial", spoke)
    if others := list(set(held) - {job.id for job in jobs}):
        found = tx.all("SELECT * FROM jobs WHERE id = ANY(?)", others)
        jobs += [job for job in found if job.spoke == spoke]
    return jobs


def _follow(tx: Transaction, job: Row, held: Held, answer: Answer, is_fresh: bool) -> bool:
    """Returns whether the job counts as running."""
    runs: bool = job.state == "running"
    if job.state != "succeeded" and (job.cancelling or job.cause == "timeout"):
        answer.cancel.append(Attempt(held.job, held.attempt))
        if not job.told:
            tx.update("jobs", job.id, told=True)
            answer.is_news = True
    elif is_fresh and held.attempt == job.attempt:
        if job.state == "queued" and job.cause == "silence":
            attempts.resume_attempt(tx, job)
            runs = True
        if runs and held.progress and (progress := encoded(held.progress)) != job.progress:
            tx.update("jobs", job.id, progress=progress)
    return runs


def _hand_out(
    tx: Transaction, answer: Answer, room: int, held: list[str], running: list[Row]
) -> None:
    busy = [job.volume for job in running if job.kind == "backup"]
    full: list[str] = []
    while room > 0 and (job := tx.one(_NEXT, answer.spoke, held, busy, full, full, tx.now, tx.now)):
        if job.not_before > tx.now:
            answer.next_due = job.not_before
            return
        window = decode_terms(job.terms).window
        if window and (opens := window.span(tx.now)[0]) > tx.now:
            tx.run(
                """UPDATE jobs SET not_before = ?
                WHERE spoke = ? AND state = 'queued' AND terms = ? AND not_before < ?""",
                *(opens, answer.spoke, job.terms, opens),
            )
            continue
        used = [each for each in (job.repository, job.destination) if each]
        if job.limited and (without_room := repositories.full_among(tx, used)):
            full += without_room
            continue
        attempts.begin(tx, job)
        answer.orders.append(_order(job, job.attempt + 1))
        answer.is_news = True
        busy += [job.volume] * (job.kind == "backup")
        room -= 1


def _order(job: Row, attempt: int) -> Order:
    key = derived_id(job.serial, job.created)[:16]  # a new database counts from 1 again
    return Order(job.id, attempt, decode_task(job.task), decode_terms(job.terms).limits, key)
