"""The manifests that go with a snapshot, and what a restore makes of them.

Whoever can write to a repository can write a manifest. So a new PVC takes only named fields.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from blockhaul.kubernetes.operator.kinds import Body, Kind
from blockhaul.runtime.errors import BlockhaulError

CLAIM_SUFFIX, VM_SUFFIX = ".pvc.json", ".vm.json"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
# Controllers act on these, or they describe the old volume.
_OF_THE_SYSTEM = re.compile(r"([^/]*\.)?(kubernetes\.io|k8s\.io|kubevirt\.io|blockhaul\.io)/")
_OF_THE_USER = ("app.kubernetes.io/", "instancetype.kubevirt.io/")


class _Metadata(msgspec.Struct):
    name: str = ""
    namespace: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Manifest(msgspec.Struct):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    spec: dict[str, Any] = {}
    status: dict[str, Any] = {}

    def metadata_as(self, name: str) -> Body:
        labels, annotations = self.metadata.labels, self.metadata.annotations
        return {"name": name, "labels": _users(labels), "annotations": _users(annotations)}


def stored_form(kind: Kind, body: Body) -> str:
    metadata = body["metadata"]
    kept = {key: metadata[key] for key in ("name", "namespace", "labels") if key in metadata}
    notes = {k: v for k, v in metadata.get("annotations", {}).items() if k != _LAST_APPLIED}
    manifest = {
        "apiVersion": kind.api_version,
        "kind": kind.name,
        "metadata": kept | {"annotations": notes},
        "spec": body["spec"],
    }
    if capacity := body.get("status", {}).get("capacity"):
        manifest["status"] = {"capacity": capacity}
    return msgspec.json.encode(manifest).decode()


def read(text: str | None) -> Manifest:
    """An empty one if there is none, as in a snapshot that the command line made."""
    try:
        return msgspec.json.decode(text or "{}", type=Manifest)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BlockhaulError(f"the snapshot holds a manifest that is not one: {error}") from None


def quantity(text: object) -> int:
    """Of storage, as Kubernetes writes it."""
    found = re.fullmatch(r"(\d{1,22}(?:\.\d{1,9})?)(?:([KkMGTPE])(i?)|(m)|e(\d\d?))?", str(text))
    if found is None:
        raise BlockhaulError(f"{text!r:.40} is not a size")
    number, prefix, binary, milli, exponent = found.groups()
    whole, _, fraction = number.partition(".")
    power = " KMGTPE".index((prefix or " ").upper())
    scale: int = (1024 if binary else 1000) ** power * 10 ** int(exponent or 0)
    divisor: int = 10 ** len(fraction) * (1000 if milli else 1)
    return -(-int(whole + fraction) * scale // divisor)


def capacity_of(claim: Body) -> int:
    asked = claim["spec"].get("resources", {}).get("requests", {}).get("storage", 0)
    return quantity(claim.get("status", {}).get("capacity", {}).get("storage", asked))


def restored_vm(manifest: Manifest, name: str, claims: Mapping[str, str]) -> Body:
    """Halted, and on the restored PVCs. Under another name it is another machine."""
    try:
        return _restored_vm(manifest, name, claims)
    except (AttributeError, KeyError, RecursionError, TypeError) as error:
        raise BlockhaulError(
            f"the snapshot's manifest is not a VM's ({error!r:.100}); restore its PVCs alone"
        ) from None


def _restored_vm(manifest: Manifest, name: str, claims: Mapping[str, str]) -> Body:
    spec = copy.deepcopy(manifest.spec)
    for key in "running", "dataVolumeTemplates":
        spec.pop(key, None)
    for key in "instancetype", "preference":  # their revisions belonged to the old VM
        spec.get(key, {}).pop("revisionName", None)
    machine = spec["template"]["spec"]
    for volume in machine.get("volumes", ()):
        if source := volume.pop("dataVolume", None):
            volume["persistentVolumeClaim"] = {"claimName": source.pop("name"), **source}
        if claim := volume.get("persistentVolumeClaim"):
            claim["claimName"] = claims.get(claim["claimName"], claim["claimName"])
    if name != manifest.metadata.name:
        domain = machine.get("domain", {})
        for key in "uuid", "serial":
            domain.get("firmware", {}).pop(key, None)
        for interface in domain.get("devices", {}).get("interfaces", ()):
            interface.pop("macAddress", None)
    return {"metadata": manifest.metadata_as(name), "spec": spec | {"runStrategy": "Halted"}}


def _users(marks: Mapping[str, str]) -> dict[str, str]:
    return {
        key: value
        for key, value in marks.items()
        if key.startswith(_OF_THE_USER) or not _OF_THE_SYSTEM.match(key)
    }
