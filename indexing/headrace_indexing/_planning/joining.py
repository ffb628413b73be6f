"""Put files in order along one dimension, and refuse those that do not belong together."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace._arrays import Array
from headrace._errors import SourceError, suggest
from headrace._format import times
from headrace._format.manifest import Coordinate, time_coordinate
from headrace_indexing._sources.layout import FileLayout

# Of the grid's spacing: enough for float32 jitter, and far from a shift of half a cell.
_GRID_TOLERANCE = 0.01


@dataclass(frozen=True)
class Frame:
    """The sizes and coordinates of a file, or of the dataset so far."""

    name: str
    sizes: Mapping[str, int]
    coordinates: Mapping[str, Coordinate]

    @staticmethod
    def of(layout: FileLayout) -> Frame:
        return Frame(str(layout.file), layout.sizes, layout.coordinates)


def choose_along(samples: Sequence[FileLayout], given: str | None) -> str:
    """Time, or the unlimited dimension, or the one in which two files differ, or the first."""
    first, last = Frame.of(samples[0]), Frame.of(samples[-1])
    if given is not None:
        if given not in first.sizes:
            raise SourceError(
                f"{first.name} has no dimension {given!r}. {suggest(given, first.sizes)}"
            )
        return given
    preferred = [dim for dim in first.sizes if time_coordinate(first.coordinates, dim)]
    preferred += samples[0].unlimited + [dim for dim in first.sizes if dim.lower() == "time"]
    differing = [dim for dim in first.sizes if _difference(first, last, dim)]
    return next(
        iter([d for d in preferred if d in differing] + preferred + differing + [*first.sizes])
    )


def in_order(layouts: Sequence[FileLayout], along: str, base: Frame | None) -> list[FileLayout]:
    """By coordinate where there is one, and otherwise as given."""
    frames = [*([base] if base else []), *map(Frame.of, layouts)]
    name = time_coordinate(frames[0].coordinates, along) or along
    for frame in frames[1:]:
        _check_same_grid(frames[0], frame, along, name)
    label = frames[0].coordinates.get(name)
    if len(frames) == 1 or label is None or label.values.dtype.kind == "U":
        return list(layouts)
    runs = (frame.coordinates[name].values for frame in frames)
    falling = next((bool(run[-1] < run[0]) for run in runs if len(run) > 1), False)
    ordered = sorted(layouts, key=lambda found: found.coordinates[name].values[0], reverse=falling)
    for before, after in itertools.pairwise([*frames[: bool(base)], *map(Frame.of, ordered)]):
        earlier, later = before.coordinates[name].values, after.coordinates[name].values
        if not (later.max() < earlier.min() if falling else later.min() > earlier.max()):
            advice = (
                "Only steps after the dataset's last can be appended."
                if before is base
                else "Leave one of them out, or name another dimension with --along."
            )
            raise SourceError(
                f"{after.name} ({name} {_span(later, label)}) does not follow "
                f"{before.name} ({_span(earlier, label)}). {advice}"
            )
    return ordered


def joined_coordinates(
    frames: Sequence[Frame], along: str
) -> tuple[dict[str, Coordinate], list[str]]:
    """The coordinates of all frames in turn, and the names of those on which they disagree."""
    joined, dropped = {}, []
    for name, first in frames[0].coordinates.items():
        others = [frame.coordinates.get(name) for frame in frames]
        parts = [found.values for found in others if found and not _unlike(first, found)]
        if len(parts) == len(frames) and first.dim == along:
            joined[name] = replace(first, values=np.concatenate(parts))
        elif len(parts) == len(frames) and all(_same_labels(first.values, part) for part in parts):
            joined[name] = first
        else:
            dropped.append(name)
    return joined, dropped


def _check_same_grid(first: Frame, other: Frame, along: str, ordering: str) -> None:
    differences = [_difference(first, other, dim) for dim in first.sizes if dim != along]
    differences.append(
        _unlike(first.coordinates.get(ordering), other.coordinates.get(ordering), ordering)
    )
    for difference in filter(None, differences):
        raise SourceError(
            f"{other.name} does not match {first.name}: {difference}. Files joined along "
            f"{along!r} must share one grid."
        )


def _difference(first: Frame, other: Frame, dim: str) -> str | None:
    if dim not in other.sizes:
        return None
    if first.sizes[dim] != other.sizes[dim]:
        return f"{dim!r} has {other.sizes[dim]} steps instead of {first.sizes[dim]}"
    mine, theirs = first.coordinates.get(dim), other.coordinates.get(dim)
    if (
        mine
        and theirs
        and not _unlike(mine, theirs)
        and not _same_labels(mine.values, theirs.values)
    ):
        spans = _span(theirs.values, theirs), _span(mine.values, mine)
        return f"the values of {dim!r} differ ({' against '.join(spans)})"
    return _unlike(mine, theirs, dim)


def _unlike(mine: Coordinate | None, theirs: Coordinate | None, name: str = "") -> str | None:
    """Why the values of two coordinates cannot be compared."""
    if mine is None or theirs is None:
        return None if mine is theirs else f"only one has the coordinate {name!r}"
    for what, one, other in (
        ("calendar", mine.calendar, theirs.calendar),
        ("units", mine.attrs.get("units"), theirs.attrs.get("units")),
        ("dimension", mine.dim, theirs.dim),
        ("text type", mine.values.dtype.kind == "U", theirs.values.dtype.kind == "U"),
    ):
        if one != other:
            return f"{name!r} has the {what} {other!r} instead of {one!r}"
    return None


def _same_labels(mine: Array, theirs: Array) -> bool:
    if mine.shape != theirs.shape or "f" not in (mine.dtype.kind, theirs.dtype.kind):
        return np.array_equal(mine, theirs)
    if mine.size > 1:
        spacing = np.nan_to_num(np.abs(np.diff(mine.astype(np.float64))).min())
        return np.allclose(mine, theirs, rtol=0, atol=_GRID_TOLERANCE * spacing, equal_nan=True)
    return np.allclose(mine, theirs, rtol=1e-6, atol=0, equal_nan=True)


def _span(values: Array, coordinate: Coordinate) -> str:
    ends = values[[0, -1]]
    first, last = times.to_text(ends, coordinate.calendar) if coordinate.calendar else ends
    return f"{first} to {last}"
