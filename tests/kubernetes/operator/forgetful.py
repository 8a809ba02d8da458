"""`blockhaul`, but the reply to each write is lost once: as if it were killed right after each."""

from blockhaul.cli.main import run
from blockhaul.kubernetes.operator.client import ApiError, Cluster

request, seen = Cluster.request, set()


async def losing_replies(cluster, method, path, body=None, **options):
    reply = await request(cluster, method, path, body, **options)
    status = body[1]["value"] if isinstance(body, list) else {}
    # An instant is tried only three times. The tests kill the operator within it for real.
    is_instant = status.get("phase") == "Snapshotting" or path.endswith("/volumesnapshots")
    what = body["metadata"].get("name") if method == "POST" else status.get("progress", str(body))
    key = method, path, what, status.get("phase")
    is_spared = is_instant or "/leases" in path or path.endswith("/events")
    if method != "GET" and not is_spared and key not in seen:
        seen.add(key)
        raise ApiError(0, "the reply was lost")
    return reply


if __name__ == "__main__":
    Cluster.request = losing_replies
    run()
