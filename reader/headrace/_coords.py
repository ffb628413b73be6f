"""A dataset's coordinates as users see them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from headrace._arrays import Array
from headrace._errors import UnknownNameError, suggest
from headrace._format import times
from headrace._index.tree import Index
from headrace._view import View


class Coords(Mapping[str, Array]):
    """Made when asked for, since positions can be many and 2-D coordinates must be fetched."""

    def __init__(self, index: Index, kept: Mapping[str, Array]) -> None:
        self._index, self._kept = index, kept
        manifest = index.manifest
        in_blocks = [name for name, found in manifest.variables.items() if found.is_coordinate]
        self._names = dict.fromkeys([*manifest.sizes, *manifest.coordinates, *in_blocks])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __repr__(self) -> str:
        return f"<coordinates {', '.join(self._names)}>"

    def __getitem__(self, name: str) -> Array:
        manifest = self._index.manifest
        if name not in self._names:
            raise UnknownNameError(f"There is no coordinate {name!r}. {suggest(str(name), self)}")
        variable = manifest.variables.get(name)
        if variable is not None and variable.is_coordinate:
            return self._cut(View(self._index, variable).read(), variable.dims)
        found = manifest.coordinate(name)
        values = self._cut(found.values.copy(), () if found.dim is None else (found.dim,))
        return times.to_user(values, found.calendar) if found.calendar else values

    def _cut(self, values: Array, dims: tuple[str, ...]) -> Array:
        for axis, dim in enumerate(dims):
            if dim in self._kept:
                values = values.take(self._kept[dim], axis)
        return values
