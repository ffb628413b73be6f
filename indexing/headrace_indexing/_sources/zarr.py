"""Zarr 2 and 3, with xarray's conventions for dimensions and missing values."""

from __future__ import annotations

import base64
import struct
import warnings
from typing import Any

import numpy as np

from headrace._arrays import Array
from headrace._errors import require
from headrace._storage.location import Location
from headrace_indexing._sources.protocol import Contents, StoredArray

METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
# For a store that is one array, which has no name of its own.
BARE_ARRAY = "data"


class Zarr:
    def __init__(self, location: Location) -> None:
        self._zarr = zarr = require("zarr", "ingest", "Reading Zarr")
        store = location.url
        filesystem, path = location.filesystem()
        if location.protocol != "file":
            store = zarr.storage.FsspecStore.from_mapper(
                filesystem.get_mapper(path), read_only=True
            )
        # Consolidated metadata can be stale, but is the only way to list a store over HTTP.
        consolidated = None if location.protocol in ("http", "https") else False
        self._root: Any
        is_array = filesystem.exists(f"{path}/.zarray")
        try:
            self._root = (
                None
                if is_array
                else zarr.open_group(store, mode="r", use_consolidated=consolidated)
            )
        except ValueError:
            self._root = None
        if self._root is None:
            self._root = zarr.open_array(store, mode="r")

    def contents(self) -> Contents:
        if isinstance(self._root, self._zarr.Array):
            contents, members = Contents(), [(BARE_ARRAY, self._root)]
        else:
            contents = Contents(attrs=dict(self._root.attrs))
            # It warns of every stray file in the store.
            with warnings.catch_warnings(action="ignore"):
                members = sorted(self._root.members(max_depth=None), key=lambda item: item[0])
        for name, array in members:
            if not isinstance(array, self._zarr.Array):
                continue
            if "pickle" in repr([array.filters, array.compressors, array.serializer]).lower():
                contents.unreadable[name] = "it is pickled"
            else:
                contents.arrays[name] = _describe(name, array)
        return contents

    def read(self, name: str, box: tuple[slice, ...]) -> Array:
        array = self._root if isinstance(self._root, self._zarr.Array) else self._root[name]
        values = np.asarray(array[box])
        return np.array(values.tolist(), str) if values.dtype.kind in "OSTU" else values

    def close(self) -> None:
        pass


def _describe(name: str, array: Any) -> StoredArray:
    attrs = dict(array.attrs)
    dims = attrs.pop("_ARRAY_DIMENSIONS", None)
    if array.metadata.zarr_format == 3:
        dims = array.metadata.dimension_names or dims
        if isinstance(attrs.get("_FillValue"), str) and array.dtype.kind == "f":
            attrs["_FillValue"] = _decode_float(attrs["_FillValue"])
    elif dims is not None and array.metadata.fill_value is not None:
        attrs.setdefault("_FillValue", array.metadata.fill_value)
    if dims is None or len(dims) != array.ndim:
        dims = [None] * array.ndim
    group = name[: name.rfind("/") + 1]
    dtype = np.dtype(str) if array.dtype.kind in "STU" else array.dtype
    paths = tuple(f"{group}{dim}" if dim else None for dim in dims)
    return StoredArray(paths, array.shape, dtype, attrs, array.chunks)


def _decode_float(text: str) -> float:
    """xarray writes a float's eight bytes in base 64; other writers spell it out."""
    try:
        return float(text)
    except ValueError:
        return float(struct.unpack("<d", base64.b64decode(text))[0])
