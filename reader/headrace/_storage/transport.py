"""One attempt at one byte range, and what its failure means."""

from __future__ import annotations

import asyncio
import enum
import os
import re
from collections.abc import Awaitable, Sequence
from datetime import timedelta
from typing import Any, Protocol, runtime_checkable
from urllib.parse import quote, urlsplit

from headrace._errors import HeadraceError
from headrace._storage import process
from headrace._storage.location import Location

_SILENCE_LIMIT = timedelta(seconds=20)
# An idle connection holds on to its buffers.
_IDLE_LIMIT = timedelta(seconds=10)
_FSSPEC_LIMIT_SECONDS = 300
_STATUS = re.compile(r"(?:status code:?|status:) (\d{3})\b", re.IGNORECASE)
_MOST_CLIENTS = 16
# obstore has no more than this many of one call's ranges in flight.
RANGES_AT_ONCE = 10


class Failure(enum.Enum):
    PASSING = enum.auto()
    # A server that did answer has stopped, and may be restarting.
    DOWN = enum.auto()
    THROTTLED = enum.auto()
    EXPIRED = enum.auto()
    DAMAGED = enum.auto()
    MISSING = enum.auto()
    FORBIDDEN = enum.auto()
    NO_RANGES = enum.auto()
    REFUSED = enum.auto()


class Fault(Exception):
    """From a transport that knows what its failures mean."""

    def __init__(self, failure: Failure, advice: str, detail: str) -> None:
        super().__init__(detail)
        self.failure, self.advice = failure, advice


class Transport(Protocol):
    def get(self, key: str, start: int, stop: int) -> Awaitable[Any]:
        """The bytes, as any buffer. Called on the event loop; retrying is the caller's job."""


@runtime_checkable
class Bundling(Protocol):
    """A transport for which ranges cost the interpreter less together than one by one."""

    def get_several(
        self, keys: Sequence[str], starts: Sequence[int], stops: Sequence[int]
    ) -> Awaitable[Any]:
        """A buffer for each range. If one fails, all do."""


class _LocalFiles:
    def __init__(self, location: Location) -> None:
        self._folder = location.url

    def get(self, key: str, start: int, stop: int) -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(None, self._read, key, start, stop)

    def get_several(
        self, keys: Sequence[str], starts: Sequence[int], stops: Sequence[int]
    ) -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(
            None, list, map(self._read, keys, starts, stops)
        )

    def _read(self, key: str, start: int, stop: int) -> bytes:
        # A file object makes more system calls, and each has to win the GIL back.
        file = os.open(os.path.join(self._folder, key), os.O_RDONLY)
        try:
            data = b""
            while start < stop and (more := os.pread(file, stop - start, start)):
                data, start = data + more, start + len(more)
            return data
        finally:
            os.close(file)


class _Obstore:
    def __init__(self, location: Location) -> None:
        from obstore import store

        cloud = location.cloud()
        endpoint = (cloud.endpoint_url or "") if cloud else location.url
        arguments: dict[str, Any] = {
            "client_options": {
                "allow_http": endpoint.startswith("http:"),
                # A slow link may take any time over a reply, as long as bytes keep coming.
                "timeout": timedelta(hours=1),
                "pool_idle_timeout": _IDLE_LIMIT,
                "read_timeout": _SILENCE_LIMIT,
            },
            "retry_config": {"max_retries": 0},
        }
        self._store: store.S3Store | store.GCSStore | store.HTTPStore
        if cloud is None:
            self._store = store.HTTPStore(location.url, **arguments)
            return
        bucket, _, prefix = location.url.partition("://")[2].partition("/")
        kind = store.S3Store if location.protocol == "s3" else store.GCSStore
        self._store = kind(bucket, prefix=prefix or None, **arguments, **cloud.for_obstore())

    def get(self, key: str, start: int, stop: int) -> Awaitable[Any]:
        return self._store.get_range_async(key, start=start, end=stop)

    def get_several(
        self, keys: Sequence[str], starts: Sequence[int], stops: Sequence[int]
    ) -> Awaitable[Any]:
        if len(set(keys)) == 1:
            return self._store.get_ranges_async(keys[0], starts=starts, ends=stops, coalesce=0)
        return _all_or_none(list(map(self.get, keys, starts, stops)))


def _all_or_none(requests: Sequence[Awaitable[Any]]) -> Awaitable[Any]:
    """`gather` alone would leave the others running when one fails."""
    running = list(map(asyncio.ensure_future, requests))
    together = asyncio.gather(*running)
    together.add_done_callback(lambda _: [request.cancel() for request in running])
    return together


class _Fsspec:
    def __init__(self, location: Location) -> None:
        self._filesystem, path = location.filesystem()
        self._root = Location(path, location.protocol)

    def get(self, key: str, start: int, stop: int) -> Awaitable[Any]:
        key = quote(key) if self._root.protocol in ("http", "https") else key
        filesystem, path = self._filesystem, (self._root / key).url
        if not filesystem.async_impl:
            return asyncio.to_thread(filesystem.cat_file, path, start=start, end=stop)
        request = filesystem._cat_file(path, start=start, end=stop)
        running = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(request, filesystem.loop))
        return asyncio.wait_for(running, _FSSPEC_LIMIT_SECONDS)


_transports: dict[tuple[str, str], Transport] = {}


def transport_for(location: Location, *, renew: bool = False) -> Transport:
    """This process's client for a location, shared so that connections outlive an epoch."""
    if location.protocol == "cassandra":
        from headrace._storage.cassandra import keyspace_at

        return keyspace_at(location)
    name = (location.url, repr(location.options))
    transport = _transports.get(name)
    if transport is None or renew:
        with location.errors("connect to"):
            transport = _transports[name] = _connect(location)
        for oldest in list(_transports)[:-_MOST_CLIENTS]:
            _transports.pop(oldest, None)
    return transport


def _connect(location: Location) -> Transport:
    if location.protocol == "file":
        return _LocalFiles(location)
    url = urlsplit(location.url)
    plain_http = url.scheme in ("http", "https") and not (
        location.options or url.query or url.username
    )
    if (plain_http or location.cloud()) and not process.is_forked():
        return _Obstore(location)
    return _Fsspec(location)


def classify(error: BaseException) -> Failure:
    if isinstance(error, Fault):
        return error.failure
    text = f"{error} {error.__cause__ or ''}"
    kind = type(error).__name__
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if not isinstance(status, int):
        match = _STATUS.search(text)
        status = int(match[1]) if match else 0
    if status == 401 or kind == "UnauthenticatedError" or "ExpiredToken" in text:
        return Failure.EXPIRED
    if status == 404 or isinstance(error, FileNotFoundError) or kind == "NotFoundError":
        return Failure.MISSING
    if status == 403 or isinstance(error, PermissionError) or kind == "PermissionDeniedError":
        return Failure.FORBIDDEN
    if "NotPartial" in text or "RangeNotSupported" in text:
        return Failure.NO_RANGES
    if status in (429, 503) or "SlowDown" in text:
        return Failure.THROTTLED
    # The last is obstore's word for a range that runs past the object's end.
    if status == 416 or "InvalidRange" in text or "UnexpectedRange" in text:
        return Failure.DAMAGED
    if (400 <= status < 500 and status != 408) or isinstance(error, HeadraceError):
        return Failure.PASSING if "RequestTimeout" in text else Failure.REFUSED
    return Failure.PASSING


def _after_fork() -> None:
    process.keep_inherited(dict(_transports))
    _transports.clear()


os.register_at_fork(after_in_child=_after_fork)
