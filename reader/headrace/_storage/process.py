"""What belongs to this process: its event loop, its cores, and whether it was forked."""

from __future__ import annotations

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

_BLOCKING_THREADS = 32
_MOST_PARSERS = 4

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_parsers: ThreadPoolExecutor | None = None
_forked = False
_inherited: list[object] = []


def event_loop() -> asyncio.AbstractEventLoop:
    """The loop that runs every request of this process, on a thread of its own."""
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            _loop.set_default_executor(ThreadPoolExecutor(_BLOCKING_THREADS, "headrace-io"))
            threading.Thread(target=_loop.run_forever, name="headrace-loop", daemon=True).start()
        return _loop


def parsers() -> ThreadPoolExecutor:
    """Few, since Arrow keeps scratch memory for each thread that has parsed. For the event loop."""
    global _parsers
    if _parsers is None:
        _parsers = ThreadPoolExecutor(min(core_count(), _MOST_PARSERS), "headrace-parse")
    return _parsers


def is_forked() -> bool:
    """If so, obstore and deltalake are unusable: their threads stayed in the parent."""
    return _forked


def keep_inherited(thing: object) -> None:
    """Keep a parent's client alive in the child, where its clean-up would hang or do harm."""
    _inherited.append(thing)


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _after_fork() -> None:
    global _lock, _loop, _parsers, _forked
    keep_inherited((_loop, _parsers))
    _lock, _loop, _parsers, _forked = threading.Lock(), None, None, True


os.register_at_fork(after_in_child=_after_fork)
