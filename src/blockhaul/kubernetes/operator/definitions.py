"""The CRDs. `python -m blockhaul.kubernetes.operator.definitions` writes them into the chart."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from blockhaul.kubernetes.operator import kinds, specs, statuses
from blockhaul.kubernetes.operator.kinds import Body, Kind
from blockhaul.kubernetes.operator.specs import rules
from blockhaul.kubernetes.orders import GROUP, VERSION

DIRECTORY = Path(__file__).parent.parent / "chart" / "crds"
_HEADING = "# Written by `python -m blockhaul.kubernetes.operator.definitions`.\n"
_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}

_FIXED = " && ".join(
    "has(self.F) == has(oldSelf.F) && (!has(self.F) || self.F == oldSelf.F)".replace(
        "F", each.encode_name
    )
    for each in msgspec.structs.fields(specs.BackupSpec)
    if each.name != "deletion_policy"
)
_Backup = Annotated[
    specs.BackupSpec,
    rules(
        (f"{specs.CHOOSES} || has(self.importedFrom)", specs.CHOOSE),
        (_FIXED, "only deletionPolicy can change; make another Backup"),
    ),
]
_Restore = Annotated[
    specs.RestoreSpec,
    rules(
        (
            "has(self.backup) != has(self.snapshot) && has(self.snapshot) == has(self.repository)",
            "give either backup, or repository and snapshot",
        ),
        ("has(self.backup) || !has(self.only)", "only chooses among a Backup's items"),
        ("self == oldSelf", "a Restore cannot change; make another"),
    ),
]


def _column(name: str, path: str, kind: str = "string", *, wide: bool = False) -> Body:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


_READY = _column("Ready", '.status.conditions[?(@.type=="Ready")].status')
_WHY = _column("Message", '.status.conditions[?(@.type=="Ready")].message', wide=True)
_RUN = [
    _column("Phase", ".status.phase"),
    _column("Progress", ".status.progress"),
    _column("Repository", ".status.repository"),
    _column("Started", ".status.startTime", "date"),
    _column("Message", ".status.message", wide=True),
]


def definitions() -> dict[str, Body]:
    """By the name of their file."""
    repository = [
        _READY,
        _column("URL", ".spec.url"),
        _column("Backups", ".status.backups", "integer"),
        _column("Synced", ".status.lastSyncTime", "date"),
        _WHY,
    ]
    schedule = [
        _READY,
        _column("Schedule", ".spec.schedule"),
        _column("Paused", ".spec.paused", "boolean"),
        _column("Last success", ".status.lastSuccessTime", "date"),
        _column("Next", ".status.nextScheduleTime"),
        _WHY,
    ]
    move = [
        _column("Task", ".spec.order.task.kind"),
        _column("Phase", ".status.phase"),
        _column("Bytes", ".status.progress.done", "integer"),
        _column("Message", ".status.message", wide=True),
    ]
    # A Schedule's name leaves room for a time in its Backups' names, which go into tags.
    listed: list[tuple[Kind, Any, Any, list[Body], int]] = [
        (kinds.REPOSITORY, specs.RepositorySpec, statuses.RepositoryStatus, repository, 63),
        (kinds.SCHEDULE, specs.ScheduleSpec, statuses.ScheduleStatus, schedule, 47),
        (kinds.BACKUP, _Backup, statuses.BackupStatus, _RUN, 63),
        (kinds.RESTORE, _Restore, statuses.RunStatus, _RUN, 63),
        (kinds.MOVE, None, None, move, 63),
    ]
    return {f"{each[0].plural}.yaml": _definition(*each) for each in listed}


def _definition(kind: Kind, spec: Any, status: Any, columns: list[Body], longest: int) -> Body:
    schema = {
        "type": "object",
        "required": ["spec"],
        "properties": {
            "metadata": {
                "type": "object",
                "properties": {"name": {"type": "string", "maxLength": longest}},
            },
            "spec": _schema(spec, defaults=True) if spec else dict(_ANYTHING),
            "status": _schema(status, defaults=False) if status else dict(_ANYTHING),
        },
    }
    names = {
        "kind": kind.name,
        "plural": kind.plural,
        "singular": kind.name.lower(),
        "shortNames": [f"bh{kind.name.lower()}"],  # other tools have Backups too
        "categories": ["blockhaul"],
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            *columns,
            _column("Age", ".metadata.creationTimestamp", "date"),
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{GROUP}"},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }


def _schema(record: Any, *, defaults: bool) -> Body:
    """JSON Schema as Kubernetes takes it: with no references, no nulls and a type everywhere."""
    (root,), named = msgspec.json.schema_components([record], ref_template="{name}")

    def structural(schema: Body) -> Body:
        schema = dict(schema)
        if "anyOf" in schema:
            [given] = (each for each in schema.pop("anyOf") if each != {"type": "null"})
            return structural(given | schema)
        if "$ref" in schema:
            return structural(named[schema.pop("$ref")] | schema)
        schema.pop("title", None)
        if not defaults or schema.get("default") in (None, [], {}):
            schema.pop("default", None)
        if not schema.get("required"):
            schema.pop("required", None)
        if "enum" in schema:
            schema["type"] = "string"
        for key in {"items", "additionalProperties"} & set(schema):
            schema[key] = structural(schema[key])
        if "properties" in schema:
            schema["properties"] = {k: structural(v) for k, v in schema["properties"].items()}
        return schema

    return structural(root)


def text_of(definition: Body) -> str:
    unshared = msgspec.json.decode(msgspec.json.encode(definition))  # or YAML would use anchors
    return _HEADING + yaml.safe_dump(unshared, sort_keys=False, width=100, default_flow_style=None)


if __name__ == "__main__":
    for file_name, each in definitions().items():
        (DIRECTORY / file_name).write_text(text_of(each))
