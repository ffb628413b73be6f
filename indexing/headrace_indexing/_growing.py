"""From a version and some described files to the next version."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from headrace._errors import HeadraceError, SourceError
from headrace._format.manifest import Manifest
from headrace._format.schema import INDEX_FOLDER, PACKS_FOLDER, STAGING_FOLDER
from headrace._index.tree import Index
from headrace._storage.delta_log import load_snapshot
from headrace._storage.location import Location
from headrace_indexing._engines import Engine
from headrace_indexing._planning.detail import Detail
from headrace_indexing._planning.joining import Frame, in_order
from headrace_indexing._planning.manifests import THE_DATASET, next_manifest
from headrace_indexing._planning.tasks import plan_tasks
from headrace_indexing._sources.files import SourceFile
from headrace_indexing._sources.layout import FileLayout
from headrace_indexing._writing.commit import Job, sources_taken


def existing(dataset: Location) -> Index | None:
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


def not_yet_taken(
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


def grow(
    job: Job,
    workers: Engine,
    dataset: Location,
    base: Index | None,
    layouts: Sequence[FileLayout],
    along: str,
    block: Mapping[str, int],
    detail: Detail,
) -> tuple[Manifest, int, list[FileLayout]]:
    """Returns the new manifest, its version, and the layouts in their order."""
    before = base.manifest if base else None
    frame = Frame(THE_DATASET, before.sizes, before.coordinates) if before else None
    layouts = in_order(layouts, along, frame)
    manifest = detail.applied(next_manifest(before, layouts, along, block), before)
    segment_rows = workers.stage(plan_tasks(dataset, job.id, manifest, layouts), job.staging)
    records = [
        {"url": str(found.file), "identity": found.file.identity, "steps": found.sizes[along]}
        for found in layouts
    ]
    return manifest, job.commit(manifest, segment_rows, records), layouts
