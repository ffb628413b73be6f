"""Find sources, tell whether they have changed, and open each by its format."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import xxhash

from headrace._errors import SourceError
from headrace._storage.location import Location
from headrace._units import KIB, MIB
from headrace_indexing._sources.hdf5 import Hdf5
from headrace_indexing._sources.netcdf3 import NetCdf3
from headrace_indexing._sources.protocol import Source
from headrace_indexing._sources.zarr import METADATA_FILES, Zarr

_EXTENSIONS = (".nc", ".nc3", ".nc4", ".cdf", ".netcdf", ".h5", ".hdf5", ".he5")
_NETCDF3_MAGIC = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_HDF5_MAGIC_OFFSETS = (0, *(512 << power for power in range(8)))
_ETAGS = ("ETag", "etag")
_TIMES = ("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "created")


@dataclass(frozen=True)
class SourceFile:
    location: Location
    # The ETag, or the size and time: it changes when the content does.
    identity: str
    size: int
    is_zarr: bool = False

    def __str__(self) -> str:
        return str(self.location)


def find_sources(patterns: Iterable[Location], dataset: Location) -> list[SourceFile]:
    """The files and Zarr stores that some paths, folders and globs stand for, each once."""
    found: dict[str, SourceFile] = {}
    for pattern in patterns:
        with pattern.errors("read", SourceError):
            matches = list(_Finder(pattern, dataset).matches())
        if not matches:
            raise SourceError(f"There is no NetCDF, HDF5 or Zarr data in {pattern}.")
        found.update((str(match), match) for match in matches)
    return list(found.values())


@contextmanager
def open_source(file: SourceFile, *, header_only: bool = False) -> Iterator[Source]:
    """Whatever goes wrong while it is open becomes an error that names the file."""
    with file.location.errors("read", SourceError), closing(_open(file, header_only)) as source:
        yield source


def _open(file: SourceFile, header_only: bool) -> Source:
    if file.is_zarr:
        return Zarr(file.location)
    filesystem, path = file.location.filesystem()
    is_local = file.location.protocol == "file"
    reading = ("blockcache", 256 * KIB) if header_only else ("readahead", 4 * MIB)
    stream: IO[bytes] = (
        open(path, "rb")  # noqa: SIM115
        if is_local
        else filesystem.open(path, "rb", cache_type=reading[0], block_size=reading[1])
    )
    try:
        kind = _kind(stream, file.size)
        if kind == "netcdf3":
            return NetCdf3(stream, file.size)
        if kind is None:
            raise ValueError("it is not NetCDF, HDF5 or Zarr" if file.size else "the file is empty")
        if is_local:
            stream.close()
        return Hdf5(path if is_local else stream)
    except BaseException:
        stream.close()
        raise


def _kind(stream: IO[bytes], size: int) -> str | None:
    head = stream.read(min(size, _HDF5_MAGIC_OFFSETS[-1] + len(_HDF5_MAGIC)))
    stream.seek(0)
    if head.startswith(_NETCDF3_MAGIC):
        return "netcdf3"
    return "hdf5" if any(head.startswith(_HDF5_MAGIC, at) for at in _HDF5_MAGIC_OFFSETS) else None


class _Finder:
    def __init__(self, pattern: Location, dataset: Location) -> None:
        self._pattern, self._dataset = pattern, dataset
        self._filesystem, self._path = pattern.filesystem()

    def matches(self) -> Iterator[SourceFile]:
        filesystem, path = self._filesystem, self._path
        if self._pattern.protocol in ("http", "https"):
            yield self._on_the_web()
            return
        try:
            infos = [filesystem.info(path)]
        except FileNotFoundError:
            if not glob.has_magic(path):
                raise SourceError(f"The source {self._pattern} does not exist.") from None
            infos = _by_name(filesystem.glob(path, detail=True).values())
        for info in infos:
            info = self._followed(info)
            yield from self._in_folder(info["name"]) if _is_folder(info) else [self._file(info)]

    def _on_the_web(self) -> SourceFile:
        for name in METADATA_FILES:
            if self._filesystem.exists(url := (self._pattern / name).url):
                return SourceFile(self._pattern, _identity(self._filesystem.info(url)), 0, True)
        try:
            return replace(self._file(self._filesystem.info(self._path)), location=self._pattern)
        except FileNotFoundError:
            raise SourceError(f"The source {self._pattern} does not exist.") from None

    def _in_folder(self, folder: str) -> Iterator[SourceFile]:
        if self._location(folder) == self._dataset:
            return
        entries = _by_name(self._filesystem.ls(folder, detail=True))
        if any(_base_name(entry) in METADATA_FILES for entry in entries):
            infos = _by_name(self._filesystem.find(folder, detail=True).values())
            listing = repr([(info["name"], _identity(info)) for info in infos])
            size = sum(info["size"] for info in infos)
            yield SourceFile(
                self._location(folder), xxhash.xxh3_128_hexdigest(listing.encode()), size, True
            )
            return
        for entry in entries:
            if _base_name(entry).startswith(".") or entry["name"].rstrip("/") == folder.rstrip("/"):
                continue
            entry = self._followed(entry)
            if _is_folder(entry):
                yield from self._in_folder(entry["name"])
            elif entry["name"].lower().endswith(_EXTENSIONS) or self._has_known_magic(entry):
                yield self._file(entry)

    def _followed(self, info: dict[str, Any]) -> dict[str, Any]:
        is_link = info.get("islink") or info["type"] == "link"
        return dict(self._filesystem.info(info["name"])) if is_link else info

    def _has_known_magic(self, info: dict[str, Any]) -> bool:
        if info["type"] != "file" or not info["size"]:
            return False
        with self._filesystem.open(info["name"], "rb", block_size=128 * KIB) as stream:
            return _kind(stream, info["size"]) is not None

    def _file(self, info: dict[str, Any]) -> SourceFile:
        return SourceFile(self._location(info["name"]), _identity(info), int(info["size"]))

    def _location(self, path: str) -> Location:
        """Keeps whatever of the pattern's URL comes before the path, such as a host."""
        url, path = self._pattern.url, path.rstrip("/")
        inner = self._path.lstrip("/")
        if self._pattern.protocol != "file" and url.endswith(inner):
            return replace(self._pattern, url=url.removesuffix(inner) + path.lstrip("/"))
        is_local = self._pattern.protocol == "file"
        return replace(
            self._pattern, url=path if is_local else self._filesystem.unstrip_protocol(path)
        )


def _identity(info: dict[str, Any]) -> str:
    for name in _ETAGS:
        if info.get(name):
            return f"etag {info[name]}"
    return f"size {info['size']}, time {next((info[n] for n in _TIMES if info.get(n)), None)}"


def _is_folder(info: dict[str, Any]) -> bool:
    return bool(info["type"] == "directory")


def _base_name(info: dict[str, Any]) -> str:
    return str(info["name"].rstrip("/").rpartition("/")[2])


def _by_name(infos: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """With numbers by value, so that part2 comes before part10."""

    def natural(info: dict[str, Any]) -> list[Any]:
        pieces = re.split(r"([0-9]+)", info["name"])
        return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]

    return sorted(infos, key=natural)
