"""The manifest of the next version, from the files to add and the version before."""

from __future__ import annotations

import math
import secrets
import uuid
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace._errors import HeadraceError, HeadraceWarning, SourceError, suggest
from headrace._format.encoding import LARGEST_BLOCK
from headrace._format.manifest import Manifest, Segment, Variable, time_coordinate
from headrace._units import format_bytes
from headrace_indexing._planning.joining import Frame, joined_coordinates
from headrace_indexing._planning.shapes import choose_block
from headrace_indexing._sources.layout import Field, FileLayout

THE_DATASET = "the dataset"


def new_id() -> int:
    """For a segment or a tree. It is clear of the variables' own trees, and exact as a float."""
    return 2**32 + secrets.randbelow(2**52)


def next_manifest(
    base: Manifest | None, layouts: Sequence[FileLayout], along: str, block: Mapping[str, int]
) -> Manifest:
    first, steps = layouts[0], sum(layout.sizes[along] for layout in layouts)
    for dim in block.keys() - first.sizes.keys():
        raise HeadraceError(
            f"`block` names {dim!r}, which is not a dimension. {suggest(dim, first.sizes)}"
        )
    frames = [Frame(THE_DATASET, base.sizes, base.coordinates)] if base else []
    coordinates, dropped = joined_coordinates([*frames, *map(Frame.of, layouts)], along)
    if dropped:
        warnings.warn(
            f"The coordinates {', '.join(dropped)} are left out, since the files disagree on them.",
            HeadraceWarning,
            stacklevel=3,
        )
    if base is None:
        # A static variable may be in some of the files only.
        sizes = {dim: n for layout in layouts for dim, n in layout.sizes.items()} | {along: steps}
        names = dict.fromkeys(name for layout in layouts for name in layout.fields)
        is_time = time_coordinate(coordinates, along) or along in (*first.unlimited, "time")
        variables = {
            name: _new_variable(name, tree, layouts, sizes, along if is_time else None, block)
            for tree, name in enumerate(names, 1)
        }
        base = Manifest(
            uuid.uuid4().hex, {**sizes, along: 0}, along, variables, {}, (), first.attrs
        )
        reference = str(first.file)
    else:
        _check_same_block(base, block)
        reference = THE_DATASET
    for layout in layouts:
        for variable in base.variables.values():
            if misfit := _misfit(variable, layout.fields.get(variable.name), along):
                raise SourceError(
                    f"{variable.name!r} in {layout.file} does not match {reference}: {misfit}."
                )
    return replace(
        base,
        sizes={**base.sizes, along: base.sizes[along] + steps},
        coordinates=coordinates,
        segments=(*base.segments, Segment(new_id(), steps)),
    )


def _new_variable(
    name: str,
    tree: int,
    layouts: Sequence[FileLayout],
    sizes: Mapping[str, int],
    time: str | None,
    given: Mapping[str, int],
) -> Variable:
    fields = [layout.fields[name] for layout in layouts if name in layout.fields]
    first = fields[0]
    dtype = np.result_type(*{found.decoding.delivered for found in fields})
    markers = [found.decoding.nodata for found in fields if found.decoding.nodata is not None]
    block = choose_block({dim: sizes[dim] for dim in first.dims}, dtype.itemsize, time, given)
    if (size := math.prod(block) * dtype.itemsize) > LARGEST_BLOCK:
        raise HeadraceError(
            f"A block of {name!r} would hold {format_bytes(size)}; the limit is "
            f"{format_bytes(LARGEST_BLOCK)}. Choose a smaller block."
        )
    nodata = markers[0] if markers and dtype.kind != "f" else None
    return Variable(
        name,
        tree,
        first.dims,
        dtype.name,
        block,
        nodata,
        first.attrs,
        first.is_coordinate,
        first.digest,
    )


def _check_same_block(base: Manifest, given: Mapping[str, int]) -> None:
    for variable in base.variables.values():
        for dim, length in zip(variable.dims, variable.block, strict=True):
            wanted = given.get(dim, length)
            if length not in (wanted, min(wanted, base.sizes[dim])) and dim != base.along:
                raise HeadraceError(
                    f"The dataset's blocks are {length} long in {dim!r}, and an append keeps "
                    "that. Leave `block` out."
                )


def _misfit(variable: Variable, found: Field | None, along: str) -> str | None:
    if found is None:
        return "the file lacks it" if along in variable.dims else None
    if found.dims != variable.dims:
        return f"its dimensions are {found.dims} instead of {variable.dims}"
    units = found.attrs.get("units"), variable.attrs.get("units")
    if units[0] != units[1]:
        return f"its units are {units[0]!r} instead of {units[1]!r}"
    if along not in variable.dims and found.digest != variable.digest:
        return f"it has no dimension {along!r}, so it must be the same in every file, and is not"
    if not _holds(np.dtype(variable.dtype), found.decoding.delivered):
        return f"its {found.decoding.delivered} values do not all fit {variable.dtype}"
    return None


def _holds(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    # NumPy calls int64 to float64 safe, though it rounds.
    rounds = wide.kind == "f" and narrow.kind != "f" and narrow.itemsize == 8
    return np.can_cast(narrow, wide) and not rounds
