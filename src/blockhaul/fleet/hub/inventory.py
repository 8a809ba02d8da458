"""Taking in what a spoke has discovered. Only what differs from the last time is written."""

import itertools

from msgspec.structs import replace

from blockhaul.fleet.hub import alerts, coverage, problems, repositories, spokes
from blockhaul.fleet.hub.columns import derived_id, encoded, label_lines, searchable
from blockhaul.fleet.hub.problems import Subject
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.protocol import Inventory, Source
from blockhaul.runtime.text import fitted_text

_SORTED_BY = 200


def take_inventory(tx: Transaction, credential: str, inventory: Inventory) -> None:
    coverage.hold_policies(tx)
    spoke = spokes.note_contact(tx, credential)
    spokes.check_session(spoke, inventory.session)
    tx.update("spokes", spoke.id, session=inventory.session, slots=inventory.slots)
    if inventory.session == spoke.polling_session and inventory.slots > spoke.slots:
        tx.wake(spoke.id)
    repositories.note_repositories(tx, spoke.id, inventory.repositories)
    relabelled = spokes.describe(tx, spoke, replace(inventory, sources=(), problems=()))
    if (changed := _note_sources(tx, spoke, inventory)) or relabelled:
        vanished = _vanished(tx, changed)  # while it is known which policies chose them
        coverage.cover_spoke(tx, spoke.id)
        tx.run("DELETE FROM problems WHERE kind = 'vanished' AND volume = ANY(?)", changed)
        _note_vanished(tx, spoke, vanished)
        problems.refresh_states(tx, changed)
    problem = derived_id("discovery", spoke.id)
    if inventory.problems:
        text = fitted_text("; ".join(inventory.problems))
        problems.note(tx, problem, "discovery", Subject(spoke.id, spoke.name), text, tx.now)
    else:
        problems.clear(tx, problem)


def volume_id(spoke: str, source: str) -> str:
    return derived_id("volume", spoke, source)


def _note_sources(tx: Transaction, spoke: Row, inventory: Inventory) -> list[str]:
    """Returns the volumes that came, went or changed."""
    statement = "SELECT id, name, kind, size, labels FROM volumes WHERE spoke = ? AND gone IS NULL"
    known = {row.id: tuple(row[1:]) for row in tx.all(statement, spoke.id)}
    found = {volume_id(spoke.id, each.source): each for each in inventory.sources}
    changed = sorted(each for each in found if known.get(each) != _traits(found[each]))
    tx.run_many(
        """INSERT INTO volumes (id, spoke, source, name, kind, size, labels, label_lines, sort_key,
            search) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (id) DO UPDATE SET gone = NULL, name = excluded.name, kind = excluded.kind,
            size = excluded.size, labels = excluded.labels, label_lines = excluded.label_lines,
            sort_key = excluded.sort_key, search = excluded.search""",
        ((each, spoke.id, *_columns(spoke, found[each])) for each in changed),
    )
    # A pool that cannot be listed must not make its volumes drop out of their policies.
    if gone := [] if inventory.problems else sorted(known.keys() - found.keys()):
        tx.run("UPDATE volumes SET gone = ? WHERE id = ANY(?)", tx.now, gone)
    return changed + gone


def _vanished(tx: Transaction, changed: list[str]) -> list[Row]:
    return tx.all(
        """SELECT policy, id, name FROM coverage JOIN volumes ON id = volume
        WHERE id = ANY(?) AND gone IS NOT NULL ORDER BY policy, name""",
        changed,
    )


def _note_vanished(tx: Transaction, spoke: Row, vanished: list[Row]) -> None:
    """They miss no objective and fail no job, so nothing else would tell. One alert a policy."""
    text = "its spoke no longer finds it, so it is not backed up; if that is meant, dismiss this"
    for policy, rows in itertools.groupby(vanished, lambda row: row.policy):
        lost = [Subject(spoke.id, spoke.name, row.id, row.name, policy) for row in rows]
        for each in lost:
            problem = derived_id("vanished", policy, each.volume)
            problems.note(tx, problem, "vanished", each, text, tx.now)
        names = f"{lost[0].volume_name}" + f" and {len(lost) - 1:,} more" * (len(lost) > 1)
        alerts.send(tx, "volume-vanished", lost[0], f"{names} vanished from the policy {policy}")


def _traits(source: Source) -> tuple[object, ...]:
    return source.name, source.kind, source.size, encoded(source.labels)


def _columns(spoke: Row, source: Source) -> tuple[object, ...]:
    search = searchable(source.name, source.source, spoke.name)
    return (
        source.source,
        *_traits(source),
        label_lines(source.labels),
        source.name[:_SORTED_BY],
        search,
    )
