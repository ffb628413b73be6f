"""Ingest: files -> layouts -> tasks -> packs and staged rows -> one commit."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from headrace._errors import HeadraceError, HeadraceWarning, SourceError
from headrace._format.manifest import Manifest
from headrace._storage.location import Location, by_protocol, protocol_of
from headrace._units import whole_number
from headrace_indexing._engines import Engine, make_engine
from headrace_indexing._growing import existing, grow, not_yet_taken
from headrace_indexing._planning.detail import Detail
from headrace_indexing._planning.joining import choose_along
from headrace_indexing._sources.files import SourceFile, find_sources
from headrace_indexing._sources.layout import FileLayout, Wanted, describe
from headrace_indexing._writing.commit import Job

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
    tile: Mapping[str, int] | Literal[False] | None = None,
    classes: str | Sequence[str] | None = None,
    histograms: bool = True,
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
    detail = Detail.parse(tile, classes, histograms)
    names = [variables] if isinstance(variables, str) else list(variables or ()) or None
    remote = [found for found in map(protocol_of, [dataset, *urls]) if found != "file"]
    options = by_protocol(storage_options, remote[0] if remote else "file")
    target, patterns = (
        Location.parse(dataset, options),
        [Location.parse(url, options) for url in urls],
    )

    base = existing(target)
    files, skipped = not_yet_taken(find_sources(patterns, target), base)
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
        manifest, version, layouts = grow(
            job, workers, target, base, layouts, wanted.along, lengths, detail
        )
    left_out = {name: why for layout in layouts for name, why in layout.left_out.items()}
    return _result(manifest, version, [str(layout.file) for layout in layouts], skipped, left_out)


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
