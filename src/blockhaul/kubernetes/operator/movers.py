"""A Move's life: it waits for a slot, gets PVCs and a Job, and settles once they are gone again."""

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import hub_leftovers, kinds
from blockhaul.kubernetes.operator.client import ApiError
from blockhaul.kubernetes.operator.kinds import Body, condition_of, labels_of
from blockhaul.kubernetes.operator.mover_job import claim_name, job_of, made_for
from blockhaul.kubernetes.operator.moves import Move
from blockhaul.kubernetes.operator.objects import Context
from blockhaul.kubernetes.operator.statuses import seconds_since
from blockhaul.kubernetes.orders import clipped
from blockhaul.runtime.errors import BlockhaulError

# Movers that end make room under a quota. In an upgrade, the policy names the new image before the
# new operator leads.
_PASSING_REFUSALS = ("exceeded quota", "ValidatingAdmissionPolicy 'blockhaul-operator'")
_LOOK_EVERY = 20  # seconds; pods are not watched
_USUAL_START = 10  # seconds, within which nobody needs to be told why


async def reconcile(context: Context, namespace: str, name: str) -> float | None:
    if (body := await context.cluster.get(kinds.MOVE, namespace, name)) is None:
        return None
    move = Move(body)
    if move.is_settled:
        return await hub_leftovers.expire(context.cluster, kinds.MOVE, body)
    if move.has_ended or kinds.is_deleting(body):
        return None if await _settle(context, move) else _LOOK_EVERY
    if kinds.SLOT not in labels_of(body):
        return None
    job = await context.cluster.get(kinds.JOB, namespace, name)
    if job is None:
        phase, message = await _launch(context, move)
    elif labels_of(job).get(kinds.OWNER) != move.metadata["uid"]:
        phase, message = "Failed", f"a Job named {name} is in the way; delete it"
    else:
        phase, message = await _judge(context, move, job)
    if (phase, message := clipped(message)) != (move.status.get("phase"), move.message):
        # Only if the mover has reported nothing since, for that may be its result or its error.
        unchanged = {"resourceVersion": move.metadata["resourceVersion"]}
        changes = {"metadata": unchanged, "status": {"phase": phase, "message": message}}
        try:
            await context.cluster.patch(kinds.MOVE, namespace, name, changes, "/status")
        except ApiError as error:
            if error.status != 409:
                raise
    return min(_LOOK_EVERY, context.settings.mover_start_timeout)


async def _launch(context: Context, move: Move) -> tuple[str, str]:
    try:
        await _make_account(context, move)
        await _make_clones(context, move)
        job = job_of(move, context.settings)
        await context.cluster.create(kinds.JOB, move.metadata["namespace"], job)
    except ApiError as error:
        if not error.is_refusal:
            raise
        waited = seconds_since(move.metadata["annotations"][kinds.SLOT])
        may_pass = any(each in str(error) for each in _PASSING_REFUSALS)
        if may_pass and waited < context.settings.mover_start_timeout:
            return "Starting", str(error)
        return "Failed", f"the mover cannot be started: {error}"
    except BlockhaulError as error:
        return "Failed", str(error)
    return "Starting", ""


async def _make_account(context: Context, move: Move) -> None:
    name, namespace = orders.MOVER_ACCOUNT, move.metadata["namespace"]
    if context.account_made_for.get(namespace) == (owner := labels_of(move.body)[kinds.OWNER]):
        return
    metadata = {"name": name, "labels": {kinds.MANAGED: "true"}}
    binding = {
        "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
    }
    await context.cluster.create(kinds.ACCOUNT, namespace, {"metadata": metadata})
    await context.cluster.create(kinds.ROLE_BINDING, namespace, binding)
    context.account_made_for[namespace] = owner


async def _make_clones(context: Context, move: Move) -> None:
    cluster, namespace = context.cluster, move.metadata["namespace"]
    for index, attached in enumerate(move.spec.volumes):
        if attached.clone:
            name = claim_name(move, index)
            claim = {"metadata": made_for(move, name), "spec": attached.clone}
            found = await cluster.get(kinds.CLAIM, namespace, name, brief=True)
            if found is None:
                await cluster.create(kinds.CLAIM, namespace, claim)
            elif labels_of(found).get(kinds.OWNER) != move.metadata["uid"]:
                raise BlockhaulError(f"a PVC named {name} is in the way; delete it")


async def _judge(context: Context, move: Move, job: Body) -> tuple[str, str]:
    status, age = job.get("status", {}), seconds_since(job["metadata"]["creationTimestamp"])
    if status.get("ready"):
        return "Running", ""
    if not status.get("conditions") and age < min(
        _USUAL_START, context.settings.mover_start_timeout
    ):
        return "Starting", ""
    namespace, labels = move.metadata["namespace"], f"{kinds.OWNER}={move.metadata['uid']}"
    pods = await context.cluster.all(kinds.POD, namespace, labels)
    pod = max(pods, key=lambda each: each["metadata"]["creationTimestamp"], default=None)
    if failed := condition_of(job, "Failed"):
        error = move.report.error
        return "Failed", error.message if error else _cause_of_death(pod, failed)
    if condition_of(job, "Complete"):
        return "Failed", "the mover ended and reported nothing; check that its image is blockhaul's"
    if pod and pod["status"]["phase"] != "Pending":
        return "Running", ""  # or between two attempts
    obstacle, since = _obstacle(job, pod)
    if since and seconds_since(since) > context.settings.mover_start_timeout:
        return "Failed", f"the mover did not start in time: {obstacle}"
    return "Starting", obstacle


def _obstacle(job: Body, pod: Body | None) -> tuple[str, str | None]:
    """What keeps a mover from starting, and since when. Waiting for a turn has no time limit."""
    if pod is None:
        advice = f"`kubectl describe job {job['metadata']['name']}` says why"
        why = f"no pod was made, as under a quota or Pod Security `restricted`; {advice}"
        return why, job["metadata"]["creationTimestamp"]
    if unplaced := condition_of(pod, "PodScheduled", "False"):
        message = unplaced.get("message", "")
        since = None if "anti-affinity" in message else pod["metadata"]["creationTimestamp"]
        return f"no node takes its pod: {message}", since
    placed = condition_of(pod, "PodScheduled") or {}
    waiting = _container_state(pod).get("waiting", {})
    why = ": ".join(waiting[key] for key in ("reason", "message") if waiting.get(key))
    since = placed.get("lastTransitionTime") or pod["metadata"]["creationTimestamp"]
    return why or f"its pod is pending; see `kubectl describe pod {pod['metadata']['name']}`", since


def _cause_of_death(pod: Body | None, failed: Body) -> str:
    ended = _container_state(pod).get("terminated") if pod else None
    if not ended:
        return f"the mover's Job failed: {failed.get('message') or failed.get('reason')}"
    if ended.get("reason") == "OOMKilled":
        return "the mover ran out of memory; raise limits.memory in the Repository"
    last_words = ended.get("message", "").strip()[-300:]
    return f"the mover ended with status {ended['exitCode']}" + f": {last_words}" * bool(last_words)


def _container_state(pod: Body) -> Body:
    containers = pod["status"].get("containerStatuses") or [{}]
    return dict(containers[0].get("state", {}))


async def _settle(context: Context, move: Move) -> bool:
    """The slot is given up last, so the cap counts movers that are still stopping."""
    cluster, namespace = context.cluster, move.metadata["namespace"]
    clones = (claim_name(move, n) for n, each in enumerate(move.spec.volumes) if each.clone)
    is_clear = True
    for kind, name in (kinds.JOB, move.metadata["name"]), *((kinds.CLAIM, n) for n in clones):
        found = await cluster.get(kind, namespace, name, brief=True)
        if found and labels_of(found).get(kinds.OWNER) == move.metadata["uid"]:
            await cluster.delete(kind, found, dependents_first=kind == kinds.JOB)
            is_clear = False
    if not is_clear:
        return False
    finalizers = [each for each in move.metadata.get("finalizers", ()) if each != kinds.FINALIZER]
    changes = {
        "resourceVersion": move.metadata["resourceVersion"],
        "finalizers": finalizers,
        "labels": {kinds.STATE: kinds.SETTLED, kinds.SLOT: None},
    }
    await cluster.patch(kinds.MOVE, namespace, move.metadata["name"], {"metadata": changes})
    return True
