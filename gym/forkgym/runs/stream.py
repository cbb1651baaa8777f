"""Streams a run's groups to one reader, in small chunks so that a slow reader costs little."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

from forkgym.run_data import damage_messages
from forkgym.runs.run_state import RunState
from forkgym.runs.stall_reasons import StallReasons
from forkgym.runs.stream_encodings import Encoding
from forkgym.storage.errors import StoreError
from forkgym.storage.group_reader import StreamEntry
from forkgym.storage.slow_reader_spool import PIECE_BYTES

log = logging.getLogger("forkgym")

HEARTBEAT_SECONDS = 10
DEADLOCK_CHECK_SECONDS = 1


async def lines(
    run_state: RunState,
    encoding: Encoding,
    version_known: asyncio.Event,
    stalls: StallReasons,
    *,
    consumer: str | None,
    after: int,
    limit: int | None,
    include_stale: bool,
) -> AsyncIterator[bytes]:
    """Yield up to `limit` groups, and then an end line if the run has no more.

    If the stream stops without an end line, the reader connects again. It then learns of a restart,
    of pruning, or that the run cannot continue until the trainer acts.
    """
    checks_staleness = run_state.request.delivery.max_staleness is not None and not include_stale
    left, heartbeat = limit or 2**62, encoding.line({"type": "heartbeat"})

    def has_news() -> bool:
        stored = run_state.stored
        news = after < stored.released or stored.status != "running"
        return run_state.closed or (news and (version_known.is_set() or not checks_staleness))

    last_sent = time.monotonic()
    while left:
        try:
            async with asyncio.timeout(min(DEADLOCK_CHECK_SECONDS, HEARTBEAT_SECONDS)):
                await run_state.until(has_news)
        except TimeoutError:
            if not include_stale and stalls.deadlock(after):
                return
            if time.monotonic() - last_sent >= HEARTBEAT_SECONDS:
                why = {"waiting_for": reason} if (reason := stalls.reason()) else {}
                yield encoding.line({"type": "heartbeat", **why})
                last_sent = time.monotonic()
            continue
        if run_state.closed:
            return
        if after == (stored := run_state.stored).released:
            yield encoding.line({"type": "end", "status": stored.status, "error": stored.error})
            return
        last = min(stored.released, after + left)
        reading = asyncio.create_task(run_state.store.page(run_state.number, after, last))
        try:
            while not (await asyncio.wait([reading], timeout=HEARTBEAT_SECONDS))[0]:
                yield heartbeat  # The store is rebuilding its file.
            entries = reading.result()
        except StoreError as error:
            log.error("%s", error)
            yield encoding.line({"type": "end", "status": "unreadable", "error": str(error)})
            return
        finally:
            reading.cancel()
        damaged = [entry.seq for entry in entries if entry.is_damaged]
        if not entries or run_state.closed or (damaged and damaged[0] <= run_state.progress.pruned):
            return  # The groups were pruned or deleted, so they are not damaged.
        run_state.record_damage(damaged)
        chunk: list[bytes] = []
        size = 0
        for entry in entries:
            after = entry.seq
            if entry.packed and (
                not checks_staleness or run_state.judge_staleness(after, entry.oldest, consumer)
            ):
                left, pieces = left - 1, await encoding.group(entry.packed, after)
            else:
                pieces = iter([encoding.line(_dropped_line(run_state, entry))])
            for piece in pieces:
                chunk.append(piece)
                if (size := size + len(piece)) >= PIECE_BYTES:
                    yield b"".join(chunk)
                    chunk, size = [], 0
                    await asyncio.sleep(0)  # A fast reader must not hog the event loop.
        del reading, entries, entry, pieces  # A waiting reader must hold no group in memory.
        if chunk:
            yield b"".join(chunk)
        last_sent = time.monotonic()


def _dropped_line(run_state: RunState, entry: StreamEntry) -> dict[str, Any]:
    """Return the line that stands in for a withheld group, and that gives the reason."""
    line = {"type": "dropped", "seq": entry.seq}
    if entry.is_damaged:
        around = [span for span in run_state.progress.damaged if span[0] <= entry.seq <= span[1]]
        message = damage_messages.of_groups(run_state.store.path, run_state.id, around)
        return line | {"reason": "damaged", "message": message}
    return line | {"reason": "stale" if entry.packed else "routes_lost"}
