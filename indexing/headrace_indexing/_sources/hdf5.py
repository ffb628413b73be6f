"""HDF5, and NetCDF 4, which is HDF5 with dimension scales."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import IO, Any

import numpy as np

from headrace._arrays import Array
from headrace._errors import require
from headrace_indexing._sources.protocol import Contents, StoredArray

_ONLY_A_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
# netCDF's prefix for a variable that has a dimension's name but is not its coordinate.
_NOT_A_COORDINATE = "_nc4_non_coord_"
_NETCDF_MARKS = ("_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates", "_nc3_strict")
_BOOKKEEPING = {
    *_NETCDF_MARKS,
    "CLASS",
    "NAME",
    "DIMENSION_LIST",
    "DIMENSION_LABELS",
    "REFERENCE_LIST",
}
_FIRST_THIRD_PARTY_FILTER = 256


class Hdf5:
    def __init__(self, file: IO[bytes] | str) -> None:
        self._h5py = require("h5py", "ingest", "Reading HDF5 and NetCDF 4")
        self._stream = file
        try:
            self._file = self._h5py.File(file, "r", locking="best-effort")
        except OSError as error:
            raise ValueError(f"the file is truncated, damaged or being written: {error}") from None

    def contents(self) -> Contents:
        datasets: dict[str, Any] = {}

        def collect(path: str, item: Any) -> None:
            if isinstance(item, self._h5py.Dataset):
                datasets[path] = item

        self._file.visititems(collect)
        placeholders = {
            path
            for path, found in datasets.items()
            if found.is_scale and _bytes(found.attrs.get("NAME")).startswith(_ONLY_A_DIMENSION)
        }
        is_netcdf = bool(placeholders) or any(
            mark in item.attrs
            for item in (self._file, *datasets.values())
            for mark in _NETCDF_MARKS
        )
        numbered = {
            int(found.attrs["_Netcdf4Dimid"]): path
            for path, found in datasets.items()
            if found.is_scale and "_Netcdf4Dimid" in found.attrs
        }
        contents = Contents(attrs=_attributes(self._file))
        for path, found in datasets.items():
            name = path.replace(_NOT_A_COORDINATE, "")
            if found.is_scale and found.ndim and found.maxshape[0] is None:
                contents.unlimited.add(path)
            if path in placeholders:
                continue
            if found.shape is None:
                contents.unreadable[name] = "it has no shape"
            elif found.is_virtual or found.external:
                contents.unreadable[name] = "its values are in other files; ingest those"
            else:
                is_text = self._h5py.check_string_dtype(found.dtype) and found.dtype != "S1"
                dtype = np.dtype(str) if is_text else np.dtype(found.dtype.str)
                dims = _dims(path, found, numbered)
                attrs = _attributes(found)
                contents.arrays[name] = StoredArray(
                    dims, found.shape, dtype, attrs, found.chunks, is_netcdf
                )
        if is_netcdf:
            _stretch_to_unlimited(contents)
        return contents

    def read(self, name: str, box: tuple[slice, ...]) -> Array:
        group, slash, base = name.rpartition("/")
        renamed = f"{group}{slash}{_NOT_A_COORDINATE}{base}"
        dataset = self._file[renamed if renamed in self._file else name]
        if self._h5py.check_string_dtype(dataset.dtype):
            return np.array(dataset.asstr("utf-8", "replace")[box]).astype(str)
        filters = dataset.id.get_create_plist()
        codes = [filters.get_filter(number)[0] for number in range(filters.get_nfilters())]
        if max(codes, default=0) >= _FIRST_THIRD_PARTY_FILTER:
            require("hdf5plugin", "ingest", f"The compression of {name!r}")
        out = np.empty([part.stop - part.start for part in box], dataset.dtype)
        # Records past the end of a netCDF variable were never written.
        written = [
            max(min(p.stop, size) - p.start, 0) for p, size in zip(box, dataset.shape, strict=True)
        ]
        if tuple(written) != out.shape:
            out[...] = dataset.fillvalue
        if all(written):
            source = tuple(slice(p.start, p.start + n) for p, n in zip(box, written, strict=True))
            dataset.read_direct(out, source, tuple(map(slice, written)))
        return out

    def close(self) -> None:
        self._file.close()
        if not isinstance(self._stream, str):
            self._stream.close()


def _dims(path: str, dataset: Any, numbered: dict[int, str]) -> tuple[str | None, ...]:
    if dataset.is_scale and dataset.ndim == 1:
        return (path,)
    if dataset.is_scale and "_Netcdf4Coordinates" in dataset.attrs:
        return tuple(numbered.get(int(number)) for number in dataset.attrs["_Netcdf4Coordinates"])
    return tuple(dim[0].name.lstrip("/") if len(dim) else dim.label or None for dim in dataset.dims)


def _stretch_to_unlimited(contents: Contents) -> None:
    """An unlimited dimension is as long as the longest variable on it."""
    lengths: dict[str | None, int] = {}
    for array in contents.arrays.values():
        for dim, size in zip(array.dims, array.shape, strict=True):
            if dim in contents.unlimited:
                lengths[dim] = max(lengths.get(dim, 0), size)
    for name, array in contents.arrays.items():
        shape = tuple(map(lengths.get, array.dims, array.shape))
        contents.arrays[name] = replace(array, shape=shape)


def _attributes(item: Any) -> dict[str, Any]:
    attrs = {}
    for name in item.attrs:
        # h5py cannot convert some types, none of which decoding depends on.
        with contextlib.suppress(OSError, TypeError):
            if name not in _BOOKKEEPING:
                attrs[name] = item.attrs[name]
    return attrs


def _bytes(value: Any) -> bytes:
    return bytes(value) if isinstance(value, bytes) else str(value).encode()
