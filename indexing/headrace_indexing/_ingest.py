"""Ingest: files -> layouts -> tasks -> packs and staged rows -> one commit."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from headrace._errors import HeadraceError, HeadraceWarning, SourceError
from headrace._format.manifest import Manifest
from headrace._format.schema import INDEX_FOLDER, PACKS_FOLDER, STAGING_FOLDER
from headrace._index.tree import Index
from headrace._storage.delta_log import load_snapshot
from headrace._storage.location import Location, by_protocol, protocol_of
from headrace._units import whole_number
from headrace_indexing._engines import Engine, make_engine
from headrace_indexing._planning.joining import Frame, choose_along, in_order
from headrace_indexing._planning.manifests import THE_DATASET, next_manifest
from headrace_indexing._planning.tasks import plan_tasks
from headrace_indexing._sources.files import SourceFile, find_sources
from headrace_indexing._sources.layout import FileLayout, Wanted, describe
from headrace_indexing._writing.commit import Job, sources_taken

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class IngestResult:
    version: int
    added: list[str]
    skipped: list[str]
    # A bad file stops the whole ingest, so a result has none.
    failed: list[str]
    along: str
    # Each variable's block, by dimension.
    blocks: dict[str, dict[str, int]]
    # Arrays that were not taken, and why.
    left_out: dict[str, str] = field(default_factory=dict)


def ingest(
    sources: Path | Iterable[Path],
    dataset: Path,
    variables: str | Sequence[str] | None = None,
    block: Mapping[str, int] | None = None,
    along: str | None = None,
    in_place: bool = False,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
    *,
    nodata: float | None = None,
) -> IngestResult:
    """Copy NetCDF, HDF5 or Zarr sources into a dataset, as its first version or as an append.

    `sources` are paths, folders, globs or URLs. Files that the dataset has taken are skipped.
    """
    if in_place:
        raise HeadraceError("This Headrace only copies its sources; it cannot index them in place.")
    urls = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not urls:
        raise HeadraceError("There are no sources to ingest.")
    if not isinstance(block or {}, Mapping):
        raise HeadraceError("`block` maps dimensions to lengths, as in {'time': 4}.")
    lengths = {dim: whole_number(n, f"block[{dim!r}]", least=1) for dim, n in (block or {}).items()}
    names = [variables] if isinstance(variables, str) else list(variables or ()) or None
    remote = [found for found in map(protocol_of, [dataset, *urls]) if found != "file"]
    options = by_protocol(storage_options, remote[0] if remote else "file")
    target, patterns = (
        Location.parse(dataset, options),
        [Location.parse(url, options) for url in urls],
    )

    base = _existing(target)
    files, skipped = _not_yet_taken(find_sources(patterns, target), base)
    if base is not None and not files:
        _wanted_by(base.manifest, names, along, nodata)
        return _result(base.manifest, base.snapshot.version, [], skipped, {})
    # The engine closes first, so that no task writes while the job cleans up.
    with Job(target, base) as job, closing(make_engine(engine, target, patterns)) as workers:
        if base is None:
            wanted = _wanted_from(files, Wanted(names, nodata), along)
        else:
            wanted = _wanted_by(base.manifest, names, along, nodata)
        assert wanted.along is not None
        layouts = _describe_all(workers, files, wanted)
        before = base.manifest if base else None
        frame = Frame(THE_DATASET, before.sizes, before.coordinates) if before else None
        layouts = in_order(layouts, wanted.along, frame)
        manifest = next_manifest(before, layouts, wanted.along, lengths)
        segment_rows = workers.stage(plan_tasks(target, job.id, manifest, layouts), job.staging)
        records = [
            {
                "url": str(found.file),
                "identity": found.file.identity,
                "steps": found.sizes[wanted.along],
            }
            for found in layouts
        ]
        version = job.commit(manifest, segment_rows, records)
    left_out = {name: why for layout in layouts for name, why in layout.left_out.items()}
    return _result(manifest, version, [str(layout.file) for layout in layouts], skipped, left_out)


def _existing(dataset: Location) -> Index | None:
    """The dataset's latest version, or None if a new one may be made there."""
    if dataset.protocol in ("http", "https"):
        raise HeadraceError(f"Cannot write to {dataset}: HTTP is for reading only.")
    with dataset.errors("open"):
        filesystem, path = dataset.filesystem()
        if filesystem.isfile(path):
            raise HeadraceError(f"{dataset} is a file. The last argument is the dataset's folder.")
        entries = filesystem.ls(path, detail=False) if filesystem.isdir(path) else []
    if snapshot := load_snapshot(dataset / INDEX_FOLDER):
        return Index(dataset, snapshot)
    names = {entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.rstrip("/") != path}
    if foreign := sorted(
        names - {INDEX_FOLDER, PACKS_FOLDER, STAGING_FOLDER, ".DS_Store", "lost+found"}
    ):
        raise HeadraceError(
            f"{dataset} holds {foreign[0]!r} and is not a Headrace dataset. The last argument is "
            "the dataset's folder: give a new or empty one."
        )
    return None


def _not_yet_taken(
    files: list[SourceFile], base: Index | None
) -> tuple[list[SourceFile], list[str]]:
    taken = {record["url"]: record["identity"] for record in (sources_taken(base) if base else ())}
    for file in files:
        if taken.get(str(file), file.identity) != file.identity:
            raise SourceError(
                f"{file} has changed since it was ingested, and this Headrace has no --replace. "
                "Leave it out to keep the old values, or ingest into a new dataset."
            )
    new = [file for file in files if str(file) not in taken]
    return new, [str(file) for file in files if str(file) in taken]


def _wanted_from(files: Sequence[SourceFile], given: Wanted, along: str | None) -> Wanted:
    """Settle, from the first files, what to take from them all."""
    first = describe(files[0], given)
    names = [name for name, found in first.fields.items() if not found.is_coordinate]
    dims = {name: found.dims for name, found in first.fields.items()}
    unsettled = Wanted(names, given.nodata, dims=dims, optional=frozenset(names))
    along = choose_along([first, *(describe(file, unsettled) for file in files[1:2])], along)
    static = frozenset(name for name in names if along not in dims[name])
    return Wanted(names, given.nodata, along, dims, static)


def _wanted_by(
    manifest: Manifest, names: Sequence[str] | None, along: str | None, nodata: float | None
) -> Wanted:
    if along not in (None, manifest.along):
        raise HeadraceError(f"The dataset grows along {manifest.along!r}, not {along!r}.")
    own = manifest.data_variables
    static = frozenset(name for name in own if manifest.along not in manifest.variables[name].dims)
    if names is not None and {name.lstrip("/") for name in names} | static != set(own):
        raise HeadraceError(
            f"The dataset has the variables {', '.join(own)}, and an append takes just those."
        )
    dims = {name: variable.dims for name, variable in manifest.variables.items()}
    return Wanted(own, nodata, manifest.along, dims, static)


def _describe_all(engine: Engine, files: Sequence[SourceFile], wanted: Wanted) -> list[FileLayout]:
    layouts = engine.map(partial(describe, wanted=wanted), files, "Reading headers")
    # Once for each kind, not once for each file.
    notes = {text: layout.file for layout in reversed(layouts) for text in layout.warnings}
    for text, file in notes.items():
        warnings.warn(f"In {file}, {text}", HeadraceWarning, stacklevel=3)
    for layout in layouts:
        if wanted.along not in layout.sizes:
            raise SourceError(
                f"{layout.file} has no dimension {wanted.along!r} to be joined along."
            )
    return layouts


def _result(
    manifest: Manifest, version: int, added: list[str], skipped: list[str], left_out: dict[str, str]
) -> IngestResult:
    blocks = {
        name: dict(zip(variable.dims, variable.block, strict=True))
        for name, variable in manifest.variables.items()
    }
    return IngestResult(version, added, skipped, [], manifest.along, blocks, left_out)
