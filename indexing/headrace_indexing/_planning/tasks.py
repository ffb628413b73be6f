"""Cut a new segment into tasks. A task is plain data, and makes one pack."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace._arrays import Array, ceil_div, offsets, unflatten
from headrace._errors import SourceError
from headrace._format.manifest import Manifest, Variable
from headrace._format.schema import FANOUT_BITS, PACKS_FOLDER
from headrace._storage.location import Location
from headrace_indexing._planning.manifests import new_id
from headrace_indexing._planning.shapes import bit_count, choose_task, interleave
from headrace_indexing._sources.cf import Decoding
from headrace_indexing._sources.files import SourceFile
from headrace_indexing._sources.layout import FileLayout

MOST_TASKS = 10_000_000


@dataclass(frozen=True)
class Excerpt:
    """Steps `start:stop` of the segment, from a file that begins at its step `origin`."""

    file: SourceFile
    decoding: Decoding
    origin: int
    start: int
    stop: int


@dataclass(frozen=True)
class Task:
    dataset: Location
    key: str
    variable: Variable
    segment: int | None
    tree: int
    # The level whose nodes are the children of the segment's row.
    top_level: int
    first_node: int
    # In blocks, of a task that no edge of the array cuts short.
    shape: tuple[int, ...]
    # For each dimension, where the task's blocks begin and end in the segment.
    edges: tuple[tuple[int, ...], ...]
    # The one that the excerpts divide.
    axis: int
    excerpts: tuple[Excerpt, ...]

    @property
    def block_count(self) -> int:
        return math.prod(len(edges) - 1 for edges in self.edges)

    @property
    def raw_bytes(self) -> int:
        cells = math.prod(edges[-1] - edges[0] for edges in self.edges)
        return cells * np.dtype(self.variable.dtype).itemsize


def plan_tasks(
    dataset: Location, job: str, manifest: Manifest, layouts: Sequence[FileLayout]
) -> list[Task]:
    """The tasks of the manifest's last segment, by rising tree and node."""
    first_tree = new_id()
    tasks: list[Task] = []
    for tree, variable in enumerate(manifest.variables.values(), first_tree):
        if manifest.along in variable.dims or len(manifest.segments) == 1:
            tasks += _of_variable(
                dataset, f"{PACKS_FOLDER}/{job}", tree, manifest, variable, layouts
            )
    return tasks


def _of_variable(
    dataset: Location,
    folder: str,
    tree: int,
    manifest: Manifest,
    variable: Variable,
    layouts: Sequence[FileLayout],
) -> Iterator[Task]:
    grows, segment = manifest.along in variable.dims, manifest.segments[-1]
    axis = variable.dims.index(manifest.along) if grows else 0
    layouts = layouts if grows else [next(x for x in layouts if variable.name in x.fields)]
    origins = offsets(np.array([layout.sizes[variable.dims[axis]] for layout in layouts]))
    sizes, phases = list(manifest.shape(variable)), [0] * len(variable.dims)
    if grows:
        # An append's first blocks are short, so that the others line up with position 0.
        sizes[axis] = segment.length
        phases[axis] = manifest.segment_positions[segment.id] % variable.block[axis]
    blocks = [
        ceil_div(size + phase, n)
        for size, phase, n in zip(sizes, phases, variable.block, strict=True)
    ]
    chunks = layouts[0].fields[variable.name].chunks
    shape = choose_task(blocks, variable.block, np.dtype(variable.dtype).itemsize, chunks)
    grid = list(map(ceil_div, blocks, shape))
    if math.prod(grid) > MOST_TASKS:
        raise SourceError(
            f"{variable.name!r} in {layouts[0].file} has the shape {tuple(sizes)}, which needs "
            f"more than {MOST_TASKS:,} tasks. Ingest fewer steps at a time, or use larger blocks."
        )
    points = unflatten(np.arange(math.prod(grid)), grid)
    nodes = interleave(points, grid) << bit_count(shape)
    top_level = max(ceil_div(bit_count(grid) + bit_count(shape), FANOUT_BITS) - 1, 0)
    lean = replace(variable, attrs={})
    for number, at in enumerate(np.argsort(nodes).tolist()):
        edges = tuple(
            _edges(*fields)
            for fields in zip(
                points[at].tolist(), shape, variable.block, phases, sizes, strict=True
            )
        )
        yield Task(
            dataset=dataset,
            key=f"{folder}/{variable.tree}-{number:06d}.pack",
            variable=lean,
            segment=segment.id if grows else None,
            tree=tree,
            top_level=top_level,
            first_node=int(nodes[at]),
            shape=tuple(shape),
            edges=edges,
            axis=axis,
            excerpts=_excerpts(layouts, variable.name, origins, edges[axis][0], edges[axis][-1]),
        )


def _edges(task: int, blocks: int, block: int, phase: int, size: int) -> tuple[int, ...]:
    edges = (n * block - phase for n in range(task * blocks, (task + 1) * blocks + 1))
    return tuple(edge for edge, _ in itertools.groupby(min(max(edge, 0), size) for edge in edges))


def _excerpts(
    layouts: Sequence[FileLayout], name: str, origins: Array, start: int, stop: int
) -> tuple[Excerpt, ...]:
    first, last = np.searchsorted(origins, start, "right") - 1, np.searchsorted(origins, stop)
    return tuple(
        Excerpt(
            layouts[at].file,
            layouts[at].fields[name].decoding,
            origin=int(origins[at]),
            start=max(start, int(origins[at])),
            stop=min(stop, int(origins[at + 1])),
        )
        for at in range(first, last)
    )
