"""Which Backups a page of a listing changes, makes and deletes."""

import asyncio
from datetime import UTC, datetime, timedelta

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import kinds
from blockhaul.kubernetes.operator.catalog import apply_page
from blockhaul.kubernetes.operator.objects import Context, Repository
from blockhaul.kubernetes.operator.settings import Settings
from blockhaul.kubernetes.operator.statuses import Listing

BEGAN = datetime(2026, 3, 1, tzinfo=UTC)


class Namespace:
    """In place of a Cluster: Backups by their names."""

    def __init__(self, *backups):
        self.backups = {each["metadata"]["name"]: each for each in backups}

    async def each(self, kind, namespace, page):
        for body in list(self.backups.values()):
            yield body

    async def create(self, kind, namespace, body):
        if kind == kinds.BACKUP:
            body["metadata"] = metadata(name := body["metadata"]["name"])
            return self.backups.setdefault(name, body)
        return None

    async def replace_status(self, kind, metadata, status):
        self.backups[metadata["name"]]["status"] = status
        return metadata

    async def delete(self, kind, body):
        del self.backups[body["metadata"]["name"]]

    def apply(self, *held, after="", **rest):
        """`held` are of the form BACKUP/PVC."""
        context = Context(self, Settings(mover_image="image", namespace="own"), None)
        spec = {"url": "s3://bucket", "secretName": "keys"}
        repository = Repository(context, {"metadata": metadata("main"), "spec": spec})
        page = orders.Listed(repository_id="1", snapshots=list(map(stored, held)), **rest)
        asyncio.run(apply_page(repository, Listing(began=BEGAN, request="", after=after), page))

    def phases(self, name):
        status = self.backups[name]["status"]
        return status["phase"], [each["phase"] for each in status["items"]]


def metadata(name):
    return {"name": name, "namespace": "shop", "uid": f"uid-{name}", "generation": 1}


def tag(name):
    return f"backup=east/shop/{name}/1"


def stored(spelled):
    name, claim = spelled.split("/")
    rest = {"time": BEGAN, "members": [], "consistency": "crash", "problems": int(claim == "torn")}
    return orders.Stored(id=spelled, name=f"pvc:east/shop/{claim}", tags=[tag(name)], **rest)


def backup(name, phase="Completed", ended=-1, repository="main", **items):
    listed = [
        {"name": f"pvc/{claim}", "phase": each, "snapshot": "id" * (each == "Completed")}
        for claim, each in (items or {"disk": "Completed"}).items()
    ]
    end = None if ended is None else (BEGAN + timedelta(seconds=ended)).isoformat()
    status = {"phase": phase, "tag": tag(name), "items": listed, "completionTime": end}
    return {"metadata": metadata(name), "spec": {"repository": repository}, "status": status}


def test_a_backup_goes_only_if_the_listing_could_have_held_its_snapshots():
    namespace = Namespace(
        backup("forgotten"),
        backup("late", ended=0),
        backup("running", "Moving", ended=None),
        backup("elsewhere", repository="other"),
        backup("failed", "Failed", disk="Failed"),
    )
    namespace.apply("running/disk")
    assert sorted(namespace.backups) == ["elsewhere", "failed", "late", "running"]


def test_while_a_snapshot_is_unreadable_backups_are_imported_and_none_goes():
    namespace = Namespace(backup("damaged"))
    namespace.apply("old/disk", unreadable=1)
    assert [namespace.phases(name)[0] for name in namespace.backups] == ["Completed", "Imported"]


def test_a_page_speaks_only_for_its_own_range():
    namespace = Namespace(*map(backup, "abcde"))
    namespace.apply("d/disk", after=tag("b"), more=True)
    assert sorted(namespace.backups) == ["a", "b", "d", "e"]


def test_items_follow_the_repository_both_ways():
    namespace = Namespace(
        backup("thinned", one="Completed", two="Completed"),
        backup("unreported", "Failed", disk="Failed"),
    )
    namespace.apply("thinned/two", "unreported/disk")
    assert namespace.phases("thinned") == ("Completed", ["Forgotten", "Completed"])
    assert namespace.phases("unreported") == ("Completed", ["Completed"])


def test_a_snapshot_that_lacks_files_is_incomplete_however_it_is_found():
    namespace = Namespace(backup("unreported", "Failed", torn="Failed"))
    namespace.apply("unreported/torn", "old/torn")
    phases = [namespace.phases(name) for name in namespace.backups]
    assert phases == [("PartiallyFailed", ["Incomplete"]), ("Imported", ["Incomplete"])]


def test_a_backup_belongs_to_a_repository_that_was_made_anew():
    namespace = Namespace(old := backup("old"))
    old["status"]["repositoryUid"] = "deleted"
    namespace.apply("old/disk")
    assert old["status"]["repositoryUid"] == "uid-main"


def test_snapshots_with_no_backup_get_one_for_as_long_as_they_are_there():
    namespace = Namespace()
    namespace.apply("old/one", "old/two")
    namespace.apply("old/two")
    [name] = namespace.backups
    assert namespace.phases(name) == ("Imported", ["Completed"])
    namespace.apply()
    assert not namespace.backups
