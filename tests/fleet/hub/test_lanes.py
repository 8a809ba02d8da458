import asyncio
import threading
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.xdist_group("hub")


def test_a_backlog_turns_its_own_kind_away_and_holds_up_no_higher_rank(monkeypatch):
    from blockhaul.fleet.hub import lanes
    from blockhaul.fleet.hub.refusals import TooManyError

    clock, database = SimpleNamespace(now=0), SimpleNamespace(last_overload=None)
    monkeypatch.setattr(lanes, "time", SimpleNamespace(monotonic=lambda: clock.now))
    lane = lanes.Lane(database, "test", threads=1, most_waiting=10, ranks=2)
    started, gate, done = threading.Event(), threading.Event(), []

    async def queue(work, rank):
        task = asyncio.create_task(lane.call(work, rank))
        await asyncio.sleep(0)
        return task

    async def overload():
        stuck = await queue(lambda: (started.set(), gate.wait(60)), 1)
        started.wait(60)
        poll = await queue(lambda: done.append("poll"), 1)
        dropped = await queue(lambda: done.append("dropped"), 1)
        dropped.cancel()
        await asyncio.wait([dropped])
        clock.now = 6
        with pytest.raises(TooManyError):
            await lane.call(lambda: done.append("late"), 1)
        report = await queue(lambda: done.append("report"), 0)
        gate.set()
        await asyncio.gather(stuck, poll, report)
        await lane.call(lambda: done.append("later"), 1)

    asyncio.run(overload())
    assert (done, database.last_overload) == (["report", "poll", "later"], 6)
