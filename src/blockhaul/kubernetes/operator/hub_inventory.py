"""What a hub is told of the cluster. A source is `pvc:NAMESPACE/NAME` or `vm:NAMESPACE/NAME`."""

from collections.abc import AsyncIterator
from itertools import islice

from blockhaul import __version__
from blockhaul.fleet import protocol
from blockhaul.kubernetes.operator import guests, kinds, manifests, tags
from blockhaul.kubernetes.operator.client import ApiError
from blockhaul.kubernetes.operator.enrolment import SpokeFile
from blockhaul.kubernetes.operator.kinds import Body, Kind
from blockhaul.kubernetes.operator.objects import Context

_MOST_LABELS, _LONGEST_KEY, _MOST_REPOSITORIES = 60, 200, 1000


async def take_inventory(context: Context, file: SpokeFile, session: str) -> protocol.Inventory:
    sources, disks = [], set()
    async for machine in _covered(context, file, kinds.VM):
        claims = guests.claims_of(machine["spec"].get("template", {}).get("spec", {}))
        disks |= {(machine["metadata"]["namespace"], each) for each in claims}
        if claims:
            sources.append(_source(context, "vm", machine, None))
    async for claim in _covered(context, file, kinds.CLAIM):
        is_disk = (claim["metadata"]["namespace"], claim["metadata"]["name"]) in disks
        if not is_disk and claim["status"].get("phase") == "Bound":
            sources.append(_source(context, "pvc", claim, manifests.capacity_of(claim)))
    repositories = [
        protocol.Repository(
            f"{each['metadata']['namespace']}/{each['metadata']['name']}",
            " at ".join(filter(None, [each["spec"]["url"], each["spec"].get("endpoint")]))[:1024],
        )
        async for each in _covered(context, file, kinds.REPOSITORY)
    ]
    is_cut = len(sources) > protocol.MOST_SOURCES or len(repositories) > _MOST_REPOSITORIES
    return protocol.Inventory(
        session,
        version=__version__,
        host=context.settings.cluster_name,
        labels=file.labels,
        slots=file.jobs,
        sources=tuple(sources[: protocol.MOST_SOURCES]),
        repositories=tuple(repositories[:_MOST_REPOSITORIES]),
        kinds=("backup", "prune", *["restore"] * bool(file.targets)),
        targets=tuple(each.match for each in file.targets),
        problems=("there are too many PVCs or Repositories; narrow namespaces",) * is_cut,
    )


async def _covered(context: Context, file: SpokeFile, kind: Kind) -> AsyncIterator[Body]:
    try:
        async for each in context.cluster.each(kind, None, f"!{kinds.MANAGED}"):
            if file.covers(each["metadata"]["namespace"]) and not kinds.is_deleting(each):
                yield each
    except ApiError as error:
        if (kind, error.status) != (kinds.VM, 404):  # KubeVirt need not be there
            raise


def _source(context: Context, kind: str, body: Body, size: int | None) -> protocol.Source:
    namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
    fitting = (each for each in kinds.labels_of(body).items() if len(each[0]) <= _LONGEST_KEY)
    return protocol.Source(
        f"{kind}:{namespace}/{name}",
        tags.snapshot_name(context.settings, namespace, f"{kind}/{name}"),
        kind,
        size,
        dict(islice(fitting, _MOST_LABELS)) | {"namespace": namespace},
    )
