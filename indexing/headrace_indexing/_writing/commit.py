"""The one committer: adopt a job's staged files into the index, by compare-and-swap."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from headrace._errors import HeadraceError, StorageError
from headrace._format.manifest import Manifest
from headrace._format.schema import (
    INDEX_FOLDER,
    MANIFEST_LEVEL,
    PACKS_FOLDER,
    ROW_SCHEMA,
    SOURCE_LEVEL,
    STAGING_FOLDER,
)
from headrace._index.tree import Index
from headrace._storage.delta_log import load_snapshot, open_log
from headrace._storage.fetcher import Fetcher
from headrace._storage.location import Location
from headrace_indexing._writing.rows import rows_table
from headrace_indexing._writing.spine import extend_spine
from headrace_indexing._writing.tables import DataFile, write_file, write_version

_COPIES_AT_ONCE = 16


def sources_taken(index: Index) -> list[dict[str, Any]]:
    """The record of each file that a version holds."""
    rows = _rows_of_files(index, index.snapshot.files_with_level(SOURCE_LEVEL))
    documents = rows.filter(pc.field("level") == SOURCE_LEVEL)["document"]
    return [json.loads(document) for document in documents.to_pylist()]


class Job:
    """One attempt at the next version. Unless it commits, it removes all that it wrote."""

    def __init__(self, dataset: Location, base: Index | None) -> None:
        self.id = uuid.uuid4().hex
        self.staging = dataset / STAGING_FOLDER / self.id
        self._dataset, self._base, self._table = dataset, base, dataset / INDEX_FOLDER
        self._index_files: list[str] = []
        self._may_have_landed = False
        self._folder_existed = dataset.protocol == "file" and os.path.isdir(dataset.url)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        leftovers = [self.staging]
        if not self._may_have_landed:
            leftovers += [self._dataset / PACKS_FOLDER / self.id]
            leftovers += [self._table / name for name in self._index_files]
        for leftover in leftovers:
            # What cannot be removed is unreferenced, and must not hide the job's own error.
            with contextlib.suppress(Exception):
                _remove(leftover)
        if self._dataset.protocol == "file" and not self._may_have_landed and self._base is None:
            folders = [f"{INDEX_FOLDER}/_delta_log", INDEX_FOLDER, PACKS_FOLDER, STAGING_FOLDER]
            for folder in folders + [""] * (not self._folder_existed):
                with contextlib.suppress(OSError):
                    os.rmdir(os.path.join(self._dataset.url, folder))

    def commit(
        self, manifest: Manifest, segment_rows: pa.Table, sources: Sequence[dict[str, Any]]
    ) -> int:
        """Returns the new version."""
        base, open_rows, replaced = self._base, ROW_SCHEMA.empty_table(), []
        if base is not None:
            heads = base.snapshot.files_with_level(MANIFEST_LEVEL)
            replaced = [base.snapshot.paths[file] for file in heads]
            open_rows = _rows_of_files(base, heads).filter(pc.field("level") != MANIFEST_LEVEL)
            if not all(path.endswith("-head.parquet") for path in replaced):
                raise StorageError(
                    f"Another tool has rewritten the files of {self._table}. It can still be read, "
                    "but not appended to."
                )
        open_rows, sealed = extend_spine(manifest, open_rows, segment_rows)
        manifest_row = _documents(MANIFEST_LEVEL, 0, [manifest.to_json()])
        own = {
            "head": pa.concat_tables([manifest_row, open_rows]),
            "sealed": sealed,
            "sources": _documents(
                SOURCE_LEVEL, manifest.segments[-1].id, list(map(json.dumps, sources))
            ),
        }
        added = list(self._adopt())
        added += [
            write_file(self._table, self._claim(name), rows)
            for name, rows in own.items()
            if len(rows)
        ]
        return self._swap(added, replaced)

    def _claim(self, name: str) -> str:
        self._index_files.append(f"{self.id}-{name}.parquet")
        return self._index_files[-1]

    def _adopt(self) -> Iterator[DataFile]:
        """Copy the staged files within the store, so that no block row passes through here."""
        staged = load_snapshot(self.staging)
        if staged is None:
            raise StorageError(f"The engine left no table at {self.staging}.")
        names = [self._claim(f"{number:05d}") for number in range(len(staged.paths))]
        filesystem, folder = self._table.filesystem()

        def copy(path: str, name: str) -> None:
            filesystem.cp_file((self.staging / path).filesystem()[1], f"{folder}/{name}")

        with (
            self._table.errors("copy staged files into"),
            ThreadPoolExecutor(_COPIES_AT_ONCE) as pool,
        ):
            if self._table.cloud() is None:
                filesystem.makedirs(folder, exist_ok=True)
            list(pool.map(copy, staged.paths, names))
        columns = (staged.sizes, staged.rows, staged.lows, staged.highs)
        return map(DataFile, names, *(column.tolist() for column in columns))

    def _swap(self, added: Sequence[DataFile], replaced: Sequence[str]) -> int:
        after = self._base.snapshot.version if self._base else None
        version = 0 if after is None else after + 1
        with open_log(self._table, after) as log:
            self._may_have_landed = True
            try:
                write_version(log, after, added, replaced, {"headrace.job": self.id})
            except Exception as error:
                # A lost reply makes a commit that landed look like one that failed.
                entry = log.entry(version)
                if entry is None:
                    # It may still be on its way, so the job's files stay.
                    raise StorageError(
                        f"Cannot commit to {self._table}: {self._table.describe(error)}"
                    ) from None
                if self.id.encode() not in entry:
                    self._may_have_landed = False
                    raise HeadraceError(
                        f"Another writer committed version {version} of {self._dataset} first, "
                        "so nothing was added. Run the same ingest again."
                    ) from None
        return version


def _documents(level: int, tree: int, documents: list[str]) -> pa.Table:
    nodes = list(range(len(documents)))
    return rows_table(
        {"level": level, "tree": tree, "node": nodes, "document": documents}, len(nodes)
    )


def _rows_of_files(index: Index, files: Sequence[int]) -> pa.Table:
    with Fetcher(index.location) as fetcher:
        return pa.concat_tables(
            [ROW_SCHEMA.empty_table(), *index.files.whole_files(fetcher, files)]
        )


def _remove(location: Location) -> None:
    filesystem, path = location.filesystem()
    if location.protocol == "file":
        filesystem.rm(path, recursive=True)
        return
    # One by one: `rm` would take the path for a glob.
    with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
        list(pool.map(filesystem.rm_file, filesystem.find(path)))
