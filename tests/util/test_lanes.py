import asyncio
import contextvars
import threading
from functools import partial

import pytest

from broker.util import lanes
from broker.util.lanes import LANES_AT_FULL_SHARE, FairPool


def submit(pool, lane, work, *arguments):
    context = contextvars.Context()
    context.run(lanes.enter, lane)
    return context.run(pool.submit, work, *arguments)


def test_a_lane_that_has_its_share_waits_in_order_and_others_do_not():
    release, done = threading.Event(), []
    with FairPool(1) as pool:
        blocked = submit(pool, "noisy", release.wait)
        waiting = [submit(pool, "noisy", done.append, number) for number in range(50)]
        submit(pool, "quiet", done.append, "quiet").result(30)
        assert waiting[1].cancel()
        release.set()
        waiting[-1].result(30)
    assert blocked.result() is True
    assert done == ["quiet", 0, *range(2, 50)]


def test_lanes_take_turns_when_every_thread_is_busy():
    releases, done = [threading.Event() for _ in range(LANES_AT_FULL_SHARE)], []
    with FairPool(1) as pool:
        for number, release in enumerate(releases):
            submit(pool, f"noisy{number}", release.wait)
        second = submit(pool, "noisy0", done.append, "noisy")
        submit(pool, "quiet", done.append, "quiet")
        releases[0].set()
        second.result(30)
        for release in releases:
            release.set()
    assert done == ["quiet", "noisy"]


def test_a_failed_job_gives_its_thread_back():
    with FairPool(1) as pool:
        with pytest.raises(ZeroDivisionError):
            submit(pool, "team", divmod, 1, 0).result(30)
        assert submit(pool, "team", divmod, 7, 2).result(30) == (3, 1)


def test_long_jobs_of_a_lane_run_one_at_a_time():
    release, order = threading.Event(), []

    def first():
        release.wait()
        order.append("first")

    async def in_lane(lane, work):
        lanes.enter(lane)
        await lanes.run_long(work)

    async def main():
        noisy = asyncio.gather(in_lane("noisy", first), in_lane("noisy", partial(order.append, "second")))
        await asyncio.create_task(in_lane("quiet", partial(order.append, "quiet")))
        release.set()
        await noisy

    asyncio.run(main())
    assert order == ["quiet", "first", "second"]
