"""What users ask for. The CRDs' schemas are made from these types."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

MAX_ITEMS = 1000  # PVCs and VMs in one Backup, whose status has to fit in one object


def about(text: str) -> Meta:
    return Meta(description=text)


def rules(*checks: tuple[str, str]) -> Meta:
    """CEL that the API server evaluates, each with its message."""
    listed = [{"rule": rule, "message": message} for rule, message in checks]
    return Meta(extra_json_schema={"x-kubernetes-validations": listed})


_DNS = r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?"
Name = Annotated[str, Meta(max_length=253, pattern=f"^{_DNS}$")]
Names = Annotated[list[Name], Meta(max_length=MAX_ITEMS)]
ItemName = Annotated[str, Meta(max_length=257, pattern=f"^(pvc|vm)/{_DNS}$")]
Duration = Annotated[str, Meta(max_length=32, pattern=r"^([1-9][0-9]{0,3}[smhdw]){1,4}$")]
DurationOrZero = Annotated[str, Meta(max_length=32, pattern=r"^(0|([1-9][0-9]{0,3}[smhdw]){1,4})$")]
Quantity = Annotated[str, Meta(max_length=16, pattern=r"^[1-9][0-9]{0,5}(Ki|Mi|Gi)$")]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]
LabelKey = Annotated[str, Meta(max_length=317, pattern=r"^[A-Za-z0-9][-A-Za-z0-9_./]*$")]
LabelValue = Annotated[str, Meta(max_length=63, pattern=r"^[-A-Za-z0-9_.]*$")]
Tag = Annotated[
    str,
    Meta(min_length=1, max_length=256),
    rules(
        ("!self.matches('^(backup=|schedule=|\\\\s)')", "backup= and schedule= are the operator's")
    ),
]
Command = Annotated[list[Annotated[str, Meta(max_length=4096)]], Meta(max_length=64)]
AccessMode = Literal["ReadWriteOnce", "ReadWriteOncePod", "ReadWriteMany"]


class Spec(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    pass


class Requirement(Spec, frozen=True, kw_only=True):
    key: LabelKey
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: Annotated[list[LabelValue], Meta(max_length=64)] = []

    def __str__(self) -> str:
        if self.operator in ("In", "NotIn"):
            return f"{self.key} {self.operator.lower()} ({','.join(self.values)})"
        return self.key if self.operator == "Exists" else f"!{self.key}"


_FITTING_VALUES = rules(
    (
        "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
        "In and NotIn need values, and the other operators take none",
    )
)


class Selector(Spec, frozen=True, kw_only=True):
    match_labels: Annotated[dict[str, LabelValue], Meta(max_length=32)] = {}
    match_expressions: Annotated[
        list[Annotated[Requirement, _FITTING_VALUES]], Meta(max_length=32)
    ] = []

    def query(self, *more: str) -> str:
        equal = (f"{key}={value}" for key, value in self.match_labels.items())
        return ",".join([*equal, *map(str, self.match_expressions), *more])


class MoverLimits(Spec, frozen=True, kw_only=True):
    cpus: Annotated[float, Meta(ge=0.1, le=256)] | None = None
    memory: Annotated[Quantity, about("Such as 2Gi. Less than 256Mi counts as that.")] | None = None
    upload: Annotated[Quantity, about("Bytes a second for each mover.")] | None = None
    download: Annotated[Quantity, about("Bytes a second for each mover.")] | None = None


class PruneRule(Spec, frozen=True, kw_only=True):
    every: Annotated[DurationOrZero, about("How often space is freed. 0 is never.")] = "1d"
    grace: Annotated[DurationOrZero, about("How long what is forgotten stays.")] = "3d"


class CephSpec(Spec, frozen=True, kw_only=True):
    secret_name: Annotated[Name, about("A Secret with monitors, userID and userKey.")]


class RepositorySpec(Spec, frozen=True, kw_only=True):
    url: Annotated[
        str,
        Meta(max_length=1024, pattern=r"^s3://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\s]*)?$"),
        about("s3://BUCKET/PREFIX"),
        rules(("self == oldSelf", "url cannot change; make another Repository")),
    ]
    secret_name: Annotated[
        Name, about("A Secret with password or key, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    ]
    endpoint: Annotated[str, Meta(max_length=1024, pattern=r"^https?://[^\s@]+$")] | None = None
    region: Annotated[str, Meta(max_length=63, pattern=r"^[-A-Za-z0-9_]+$")] | None = None
    create: Annotated[bool, about("Make the repository if there is none.")] = False
    sync_every: Annotated[Duration, about("How often Backups are matched with it.")] = "1h"
    prune: PruneRule = PruneRule()
    limits: Annotated[MoverLimits | None, about("Of a mover, in place of the operator's.")] = None
    ceph: Annotated[CephSpec | None, about("Lets movers ask librbd for changed blocks.")] = None


class Hook(Spec, frozen=True, kw_only=True):
    pod_selector: Selector
    container: Annotated[Name, about("By default the pod's first.")] | None = None
    pre: Annotated[Command, about("Runs before the snapshots, with no shell.")] = []
    post: Annotated[Command, about("Runs after them, whatever happened. It may run twice.")] = []
    timeout: Duration = "30s"
    on_error: Literal["Fail", "Continue"] = "Fail"


_HAS_COMMAND = rules(
    (
        "(has(self.pre) && size(self.pre) > 0) || (has(self.post) && size(self.post) > 0)",
        "a hook needs pre or post",
    )
)


class BackupTemplate(Spec, frozen=True, kw_only=True):
    repository: Annotated[Name, about("A Repository in this namespace.")]
    pvc_selector: Annotated[Selector | None, about("PVCs by label. {} is all of them.")] = None
    vm_selector: Annotated[Selector | None, about("VirtualMachines by label.")] = None
    pvcs: Annotated[Names, about("PVCs by name.")] = []
    vms: Annotated[Names, about("VirtualMachines by name.")] = []
    tags: Annotated[list[Tag], Meta(max_length=32), about("For the snapshots.")] = []
    hooks: Annotated[list[Annotated[Hook, _HAS_COMMAND]], Meta(max_length=16)] = []
    freeze: Literal["IfPossible", "Required", "Never"] = "IfPossible"
    freeze_timeout: Annotated[Duration, about("After this a guest thaws by itself.")] = "1m"
    snapshot_timeout: Annotated[Duration, about("For the storage to cut the snapshots.")] = "5m"
    volume_snapshot_class_name: Annotated[Name, about("By default the driver's.")] | None = None
    timeout: Annotated[Duration, about("For the whole Backup.")] = "1d"
    deletion_policy: Annotated[
        Literal["Retain", "Forget"], about("What deleting the Backup does to its snapshots.")
    ] = "Retain"


class BackupSpec(BackupTemplate, frozen=True, kw_only=True):
    imported_from: (
        Annotated[str, Meta(max_length=249), about("Set on a Backup found in the repository.")]
        | None
    ) = None


CHOOSES = "has(self.pvcSelector) || has(self.vmSelector) || has(self.pvcs) || has(self.vms)"
CHOOSE = "give pvcSelector, vmSelector, pvcs or vms"


class KeepRules(Spec, frozen=True, kw_only=True):
    last: Count = 0
    within: Duration | None = None
    hourly: Count = 0
    daily: Count = 0
    weekly: Count = 0
    monthly: Count = 0
    yearly: Count = 0


_KEEPS_SOME = rules(
    (
        "has(self.within) || "
        "self.last + self.hourly + self.daily + self.weekly + self.monthly + self.yearly > 0",
        "these rules would keep nothing; give one above 0, or leave keep out to keep all",
    )
)


class ScheduleSpec(Spec, frozen=True, kw_only=True):
    schedule: Annotated[
        str,
        Meta(max_length=256, pattern=r"^(@(hourly|daily|weekly|monthly|yearly)|\S+( +\S+){4})$"),
        about("Five cron fields, or @hourly, @daily, @weekly, @monthly or @yearly."),
    ]
    template: Annotated[BackupTemplate, about("Each Backup's spec."), rules((CHOOSES, CHOOSE))]
    time_zone: Annotated[str, Meta(max_length=64), about("Such as Europe/Oslo.")] = "UTC"
    paused: bool = False
    keep: Annotated[KeepRules | None, about("For each PVC and VM."), _KEEPS_SOME] = None
    failed_history: Annotated[Count, about("How many Backups that stored nothing stay.")] = 3


class Renaming(Spec, frozen=True, kw_only=True):
    pvcs: Annotated[dict[str, Name], Meta(max_length=MAX_ITEMS)] = {}
    vms: Annotated[dict[str, Name], Meta(max_length=MAX_ITEMS)] = {}


class RestoreSpec(Spec, frozen=True, kw_only=True):
    backup: Annotated[Name, about("A Backup in this namespace.")] | None = None
    only: Annotated[
        list[ItemName], Meta(max_length=MAX_ITEMS), about("Of its items: pvc/NAME or vm/NAME.")
    ] = []
    repository: Annotated[Name, about("With snapshot, in place of backup.")] | None = None
    snapshot: (
        Annotated[str, Meta(min_length=1, max_length=512), about("An id, a name or NAME@TIME.")]
        | None
    ) = None
    rename: Annotated[Renaming | None, about("New names, by the old ones.")] = None
    storage_class_name: Annotated[Name, about("Of new PVCs. By default as it was.")] | None = None
    access_modes: Annotated[list[AccessMode], Meta(max_length=3)] = []
    overwrite: Annotated[bool, about("Write into PVCs that exist, once no pod uses them.")] = False
    create_vms: Annotated[bool, about("Make VirtualMachines too, halted.")] = False
    timeout: Duration = "1d"
