"""Tests the executors of many episodes, whose blocking calls come in together."""

import asyncio
import collections
import contextlib
import decimal
import threading
import time

import pytest

from forkgym.runtimes.inprocess import episode_threads, loop_wait_policy
from forkgym.runtimes.inprocess.environment_method_executor import EpisodeExecutor
from forkgym.runtimes.protocol import EnvironmentFailure


@pytest.fixture
def executors():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(EpisodeExecutor(30))) for _ in range(100)]


async def test_they_all_run_at_once(executors):
    everyone = threading.Barrier(len(executors), timeout=30)
    places = await asyncio.gather(*(executor.call(everyone.wait) for executor in executors))
    assert sorted(places) == list(range(len(executors)))


async def test_each_keeps_a_thread_of_its_own(executors):
    first, second = [
        await asyncio.gather(*(executor.call(threading.get_ident) for executor in executors))
        for _ in range(2)
    ]
    assert first == second
    assert len({*first, threading.get_ident()}) == len(executors) + 1


@pytest.mark.parametrize("place", [0, 50, 99])
async def test_one_that_blocks_keeps_no_result_from_the_others(executors, place):
    free = threading.Event()
    calls = [
        asyncio.create_task(executor.call(free.wait) if n == place else executor.call(int, n))
        for n, executor in enumerate(executors)
    ]
    blocked = calls.pop(place)
    assert await asyncio.gather(*calls) == [n for n in range(len(executors)) if n != place]
    assert not blocked.done()
    free.set()
    assert await blocked


async def test_one_that_raises_or_is_abandoned_costs_the_others_nothing(executors):
    calls = [
        asyncio.create_task(executor.call(int, t))
        for executor, t in zip(executors, "1x34", strict=False)
    ]
    await asyncio.sleep(0)
    calls[2].cancel()
    executors[2].close()
    one, raised, abandoned, four = await asyncio.gather(*calls, return_exceptions=True)
    assert (one, four) == (1, 4)
    assert isinstance(raised, EnvironmentFailure)
    assert isinstance(abandoned, asyncio.CancelledError)


async def test_a_system_that_has_no_more_threads_fails_only_the_new_threads(executors, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    await executors[1].call(int)
    monkeypatch.setattr("forkgym.runtimes.inprocess.episode_threads._idle", [])
    monkeypatch.setattr("_thread.start_new_thread", refuse)
    calls = [executor.call(int, "7") for executor in executors[:3]]
    first, old, last = await asyncio.gather(*calls, return_exceptions=True)
    assert old == 7
    assert "can't start new thread" in str(first) == str(last)


async def test_a_thread_that_is_used_again_brings_no_context_along():
    def widen():
        decimal.getcontext().prec += 1
        return threading.get_ident(), decimal.getcontext().prec

    seen = []
    for _ in range(2):
        with contextlib.closing(EpisodeExecutor(30)) as executor:
            seen.append([await executor.call(widen), await executor.call(widen)])
    assert seen[0] == seen[1]
    assert [precision for _, precision in seen[0]] == [29, 30]


async def test_a_call_may_wait_for_the_loop_that_started_it(executors):
    loop = asyncio.get_running_loop()

    def ask_loop(n):
        return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, n), loop).result(30)

    for size in (1, 2, 100):
        await asyncio.sleep(0.3)  # The loop is then willing to wait for calls again.
        calls = [executor.call(ask_loop, n) for n, executor in enumerate(executors[:size])]
        assert await asyncio.gather(*calls) == list(range(size))


async def test_a_call_whose_caller_left_before_it_began_ends_before_the_next(executors):
    executor, order = executors[0], []
    first = asyncio.create_task(executor.call(order.append, 1))
    asyncio.get_running_loop().call_soon(first.cancel)
    await asyncio.wait([first])
    await executor.call(order.append, 2)
    assert first.cancelled() and order == [1, 2]


async def test_the_loop_stops_waiting_for_calls_that_sleep(executors, monkeypatch):
    """The first call ends well within the wait. The second ends only if the loop does not wait."""
    monkeypatch.setattr(loop_wait_policy, "QUICK_SECONDS", 20)
    monkeypatch.setattr(episode_threads, "SERIAL_SECONDS", 20)
    monkeypatch.setattr(episode_threads._local, "wait_policy", loop_wait_policy.LoopWaitPolicy())
    loop, loop_has_run = asyncio.get_running_loop(), threading.Event()

    def wait_for_loop():
        loop.call_soon_threadsafe(loop_has_run.set)
        return loop_has_run.wait(10)

    await executors[0].call(time.sleep, 0.001)
    assert await executors[0].call(wait_for_loop)


@pytest.mark.parametrize("kind", ["blocking", "async"])
async def test_a_hung_call_is_given_up_and_keeps_the_next_from_overlapping_it(kind):
    free, calls = threading.Event(), []

    async def hang():
        await asyncio.to_thread(free.wait)

    with contextlib.closing(EpisodeExecutor(0.05)) as executor:
        with pytest.raises(EnvironmentFailure, match=r"did not return within 0\.05 s"):
            await executor.call(free.wait if kind == "blocking" else hang)
        with pytest.raises(EnvironmentFailure, match=r"append\(\) did not return"):
            await executor.call(calls.append, "early")
        free.set()
        executor.timeout = 30
        await asyncio.gather(*(executor.call(calls.append, n) for n in range(3)))
    assert calls == [0, 1, 2]


async def test_an_environments_own_timeout_is_not_taken_for_the_deadline(executors):
    def give_up():
        time.sleep(0.02)
        raise TimeoutError("the database is busy")

    with pytest.raises(EnvironmentFailure, match="the database is busy"):
        await executors[0].call(give_up)


async def test_an_async_method_that_never_yields_has_a_deadline_too():
    async def stall():
        time.sleep(0.06)

    with (
        contextlib.closing(EpisodeExecutor(0.05)) as executor,
        pytest.raises(EnvironmentFailure, match=r"stall\(\) did not return"),
    ):
        await executor.call(stall)


async def test_the_blocking_and_async_halves_of_a_call_share_one_deadline():
    def halves():
        time.sleep(0.07)
        return asyncio.sleep(0.07)

    with (
        contextlib.closing(EpisodeExecutor(0.1)) as executor,
        pytest.raises(EnvironmentFailure, match=r"halves\(\) did not return"),
    ):
        await executor.call(halves)


async def test_a_result_that_comes_just_after_a_delivery_is_not_left_behind():
    """A thread wakes the loop only if no job waits, and otherwise relies on the watchdog."""
    loop = asyncio.get_running_loop()
    dispatcher = episode_threads.ThreadDispatcher(loop)
    job = episode_threads.Job(int, loop.create_future(), loop.create_future())

    class Interleaved(collections.deque):
        def __bool__(self):
            if (was_filled := len(self) > 0) or not dispatcher.waiting:
                return was_filled
            self.append((job, (7, None)))  # One job ends, and then the last begins and hangs.
            dispatcher.waiting.clear()
            return False

    dispatcher._finished = Interleaved()
    dispatcher.waiting.append((episode_threads.EpisodeThread(), None))
    dispatcher._watchdog = loop.call_later(0, dispatcher._start_overlapping)
    dispatcher._deliver_results()
    assert await asyncio.wait_for(job.ended, 5) == (7, None)
