"""Taking in what a spoke has discovered. Only what differs from the last time is written."""

from msgspec.structs import replace

from blockhaul.fleet.hub import coverage, problems, repositories, spokes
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
        coverage.cover_spoke(tx, spoke.id)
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
