"""What one file holds, in the dataset's terms: variables, dimensions and coordinates."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from headrace._arrays import Array
from headrace._errors import SourceError, suggest
from headrace._format import times
from headrace._format.manifest import Coordinate
from headrace_indexing._sources.cf import Decoding, decoding_of, plain, plain_attributes
from headrace_indexing._sources.files import SourceFile, open_source
from headrace_indexing._sources.protocol import Contents, Source, StoredArray

MOST_DIMENSIONS = 16
LONGEST_COORDINATE = 1 << 25
_DIGEST_CELLS = 1 << 22


@dataclass(frozen=True)
class Field:
    """An array that will be stored in blocks."""

    dims: tuple[str, ...]
    decoding: Decoding
    attrs: dict[str, Any]
    chunks: tuple[int, ...] | None
    is_coordinate: bool
    digest: str | None = None


@dataclass(frozen=True)
class Wanted:
    """What to take from a file. All but `nodata` is left open until the first file is seen."""

    variables: Sequence[str] | None = None
    nodata: float | None = None
    along: str | None = None
    # Names for dimensions that the file does not name, by variable.
    dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Variables that a file may lack.
    optional: frozenset[str] = frozenset()


@dataclass
class FileLayout:
    file: SourceFile
    attrs: dict[str, Any]
    sizes: dict[str, int] = field(default_factory=dict)
    unlimited: list[str] = field(default_factory=list)
    fields: dict[str, Field] = field(default_factory=dict)
    coordinates: dict[str, Coordinate] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def describe(file: SourceFile, wanted: Wanted) -> FileLayout:
    with open_source(file, header_only=True) as source:
        return _Describer(file, source, wanted).layout()


class _Describer:
    def __init__(self, file: SourceFile, source: Source, wanted: Wanted) -> None:
        self._source, self._wanted = source, wanted
        self._contents: Contents = source.contents()
        self._arrays = self._contents.arrays
        self._layout = FileLayout(file, plain_attributes(self._contents.attrs))
        self._labels = self._named_in(("coordinates",))
        self._labels |= {name for name, array in self._arrays.items() if array.dims == (name,)}

    def layout(self) -> FileLayout:
        layout, names = self._layout, self._choose()
        paths = {dim for name in names for dim in self._arrays[name].dims if dim}
        groups = {name.rpartition("/")[0] for name in names} | {""}
        labels = [
            name
            for name, array in self._arrays.items()
            if name not in names
            and (name in self._labels or not array.shape)
            and paths.issuperset(array.dims)
            and (array.shape or name.rpartition("/")[0] in groups)
            and name not in self._named_in(("grid_mapping",))
            and array.dtype.kind in ("biufU" if len(array.shape) < 2 else "biuf")
        ]
        short = _short_names([*paths, *labels], taken=names)
        # The most dimensions first, so that unnamed ones are matched against the fullest shape.
        for name in sorted(names, key=lambda name: -len(self._arrays[name].shape)):
            self._add_field(name, short, is_coordinate=False)
        layout.fields = {name: layout.fields[name] for name in names}
        for name in labels:
            layout.left_out.pop(name, None)
            if len(self._arrays[name].shape) > 1:
                self._add_field(name, short, is_coordinate=True)
            else:
                layout.coordinates[short[name]] = self._coordinate(name, short)
        layout.unlimited = [short[dim] for dim in sorted(self._contents.unlimited & paths)]
        return layout

    def _named_in(self, attributes: tuple[str, ...]) -> set[str]:
        """The arrays that attributes of others point to, in their own group or at the root."""
        found = set()
        holders = [("", self._contents.attrs), *((n, a.attrs) for n, a in self._arrays.items())]
        for (holder, attrs), attribute in itertools.product(holders, attributes):
            for word in str(plain(attrs.get(attribute, ""))).split():
                beside = holder[: holder.rfind("/") + 1] + word
                found.add(beside if beside in self._arrays else word.lstrip("/"))
        return found

    def _choose(self) -> list[str]:
        faults = self._contents.unreadable | {
            name: fault for name, array in self._arrays.items() if (fault := _fault(name, array))
        }
        bounds = self._named_in(("bounds", "climatology")) & self._arrays.keys()
        reasons = dict.fromkeys(self._labels & self._arrays.keys(), "it is a coordinate") | faults
        reasons |= dict.fromkeys(bounds, "it holds the bounds of a coordinate")
        names = [name for name in self._arrays if name not in reasons]
        if at_root := [name for name in names if "/" not in name]:
            reasons |= {
                name: "it is in a group; name it to take it" for name in names if "/" in name
            }
            names = at_root
        if self._wanted.variables is not None:
            reasons |= dict.fromkeys(names, "it is not among the dataset's variables")
            names = self._named(self._wanted.variables, faults)
        if not names:
            listed = "".join(f" {name!r}: {why}." for name, why in list(reasons.items())[:5])
            raise SourceError(f"{self._layout.file} holds no array of numbers to ingest.{listed}")
        self._layout.left_out = {name: reasons[name] for name in sorted(reasons.keys() - names)}
        return names

    def _named(self, variables: Sequence[str], faults: dict[str, str]) -> list[str]:
        file, names = self._layout.file, dict.fromkeys(name.lstrip("/") for name in variables)
        for name in names:
            if name in faults:
                raise SourceError(f"Cannot take {name!r} from {file}: {faults[name]}.")
            if name not in self._arrays and name not in self._wanted.optional:
                usable = sorted(self._arrays.keys() - faults.keys())
                raise SourceError(f"{file} has no variable {name!r}. {suggest(name, usable)}")
        return [name for name in names if name in self._arrays]

    def _add_field(self, name: str, short: dict[str, str], is_coordinate: bool) -> None:
        array, layout = self._arrays[name], self._layout
        dims = self._name_dims(name, array, short)
        for dim, size in zip(dims, array.shape, strict=True):
            if layout.sizes.setdefault(dim, size) != size:
                raise ValueError(
                    f"{name!r} has {size} steps of {dim!r}, others {layout.sizes[dim]}"
                )
        decoding = self._decoding(name, None if is_coordinate else self._wanted.nodata)
        is_static = self._wanted.along is not None and self._wanted.along not in dims
        digest = self._digest(name, decoding) if is_static else None
        attrs = plain_attributes(array.attrs)
        layout.fields[name] = Field(dims, decoding, attrs, array.chunks, is_coordinate, digest)

    def _name_dims(self, name: str, array: StoredArray, short: dict[str, str]) -> tuple[str, ...]:
        if all(array.dims):
            return tuple(short[str(dim)] for dim in array.dims)
        if len(known := self._wanted.dims.get(name, ())) == len(array.dims):
            return known
        sizes, rank = self._layout.sizes, len(array.shape)
        if not any(array.dims):
            for other in self._layout.fields.values():
                for dims in (other.dims[-rank:], other.dims[:rank]):
                    if tuple(sizes[dim] for dim in dims) == array.shape:
                        return dims
        fresh = (f"dim_{n}" for n in itertools.count() if f"dim_{n}" not in sizes)
        return tuple(short[dim] if dim else next(fresh) for dim in array.dims)

    def _decoding(self, name: str, nodata: float | None) -> Decoding:
        try:
            return decoding_of(self._arrays[name], nodata, lambda text: self._warn(name, text))
        except ValueError as error:
            raise SourceError(f"Cannot decode {name!r} in {self._layout.file}: {error}.") from None

    def _warn(self, name: str, text: str) -> None:
        self._layout.warnings.append(f"{name!r}: {text}.")

    def _coordinate(self, name: str, short: dict[str, str]) -> Coordinate:
        array = self._arrays[name]
        dim = short[str(array.dims[0])] if array.dims else None
        if dim is not None and array.shape[0] != self._layout.sizes[dim]:
            raise ValueError(
                f"{name!r} has {array.shape[0]} values for {self._layout.sizes[dim]} steps"
            )
        if math.prod(array.shape) > LONGEST_COORDINATE:
            raise ValueError(f"the coordinate {name!r} has more than {LONGEST_COORDINATE:,} values")
        values = self._source.read(name, tuple(slice(0, size) for size in array.shape))
        attrs = plain_attributes(array.attrs)
        if values.dtype.kind == "U":
            return Coordinate(dim, values, attrs=attrs)
        values = self._decoding(name, None).values(values)
        units = str(attrs.get("units", ""))
        if " since " in units.lower():
            calendar = times.canonical_calendar(str(attrs.get("calendar", "standard")))
            try:
                decoded = np.reshape(times.from_cf(np.ravel(values), units, calendar), values.shape)
            except (ValueError, OverflowError, TypeError) as error:
                self._warn(name, f"times in {units!r} are kept as numbers ({error})")
            else:
                rest = {
                    key: value for key, value in attrs.items() if key not in ("units", "calendar")
                }
                return Coordinate(dim, decoded, calendar, rest)
        elif units and name.rpartition("/")[2] == "time":
            self._warn(name, f"times in {units!r} have no origin, and are kept as numbers")
        return Coordinate(dim, values, attrs=attrs)

    def _digest(self, name: str, decoding: Decoding) -> str:
        shape = self._arrays[name].shape
        axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= _DIGEST_CELLS)
        step = _DIGEST_CELLS // math.prod(shape[axis + 1 :])
        digest = xxhash.xxh3_128()
        for *leading, first in itertools.product(
            *map(range, shape[:axis]), range(0, shape[axis], step)
        ):
            box = [slice(at, at + 1) for at in leading]
            box += [
                slice(first, min(first + step, shape[axis])),
                *(slice(0, n) for n in shape[axis + 1 :]),
            ]
            digest.update(
                _comparable(decoding.values(self._source.read(name, tuple(box))), decoding)
            )
        return digest.hexdigest()


def _comparable(values: Array, decoding: Decoding) -> bytes:
    """Equal values give equal bytes, whatever their type, NaN's payload or the missing marker."""
    wide = values.astype("<f8")
    wide[np.isnan(wide) | (values == decoding.nodata)] = np.nan
    return wide.tobytes()


def _fault(name: str, array: StoredArray) -> str | None:
    named = [dim for dim in array.dims if dim]
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        return "it does not hold real numbers"
    if not array.shape:
        return "it is a single value"
    if array.dims == (name,):
        return "it is a coordinate"
    if not all(array.shape):
        return "it is empty"
    if len(set(named)) < len(named):
        return "it uses one dimension twice"
    if len(array.shape) > MOST_DIMENSIONS:
        return f"it has more than {MOST_DIMENSIONS} dimensions"
    return None


def _short_names(paths: Sequence[str], taken: Sequence[str]) -> dict[str, str]:
    """Without their groups, where that leaves them distinct."""
    bases = {path: path.rpartition("/")[2] for path in paths}
    uses = Counter([*bases.values(), *taken])
    return {path: base if uses[base] == 1 else path for path, base in bases.items()}
