"""NetCDF 3: classic, 64-bit offset and 64-bit data.

The header is parsed here because the libraries read a remote file whole or not at all, and
netCDF's own gives zeros for the part of a file that was cut off.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from headrace._arrays import Array
from headrace._units import KIB, MIB
from headrace_indexing._sources.protocol import Contents, StoredArray

_TYPES = dict(enumerate(["i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"], 1))
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_LARGEST_READ = 16 * MIB
_WORTH_A_SEEK = 64 * KIB


class _Header:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size
        version = self.take(4)[3]
        self._count_bytes = 8 if version == 5 else 4
        self.offset_bytes = 4 if version == 1 else 8

    def take(self, length: int) -> bytes:
        padded = length + -length % 4
        if self._file.tell() + padded > self._size:
            raise ValueError("the file is truncated, or its header is damaged")
        return self._file.read(padded)[:length]

    def number(self, length: int | None = None) -> int:
        return int.from_bytes(self.take(length or self._count_bytes))

    def dtype(self) -> np.dtype[Any]:
        code = self.number(4)
        if code not in _TYPES:
            raise ValueError(f"its header is damaged: there is no type {code}")
        return np.dtype(f">{_TYPES[code]}")

    def names(self, tag: int) -> Iterator[str]:
        """The name of each entry of a list; the caller reads the rest of the entry."""
        found, count = self.number(4), self.number()
        if found != tag and (found or count):
            raise ValueError("its header is damaged")
        for _ in range(count):
            if not (name := self.take(self.number())):
                raise ValueError("its header is damaged: a name is empty")
            yield name.decode(errors="replace")

    def attributes(self) -> dict[str, Any]:
        attrs: dict[str, Any] = {}
        for name in self.names(_ATTRIBUTES):
            dtype = self.dtype()
            data = self.take(self.number() * dtype.itemsize)
            attrs[name] = data.rstrip(b"\0") if dtype.kind == "S" else np.frombuffer(data, dtype)
        return attrs


class NetCdf3:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        header = _Header(file, size)
        records = header.number()
        dims = [(name, header.number()) for name in header.names(_DIMENSIONS)]
        unlimited = {name for name, length in dims if not length}
        self._contents = Contents(attrs=header.attributes(), unlimited=unlimited)
        self._begins: dict[str, int] = {}
        record_sizes = {}
        for name in header.names(_VARIABLES):
            own = [dims[header.number()] for _ in range(header.number())]
            attrs, dtype = header.attributes(), header.dtype()
            header.number()  # The size, which overflows for large variables.
            self._begins[name] = header.number(header.offset_bytes)
            shape = tuple(length or records for _, length in own)
            names = tuple(dim for dim, _ in own)
            self._contents.arrays[name] = StoredArray(names, shape, dtype, attrs, is_netcdf=True)
            if names and names[0] in unlimited:
                record_sizes[name] = math.prod(shape[1:]) * dtype.itemsize
        # Each variable's part of a record is padded to four bytes, unless it is alone there.
        padding = sum(-length % 4 for length in record_sizes.values()) * (len(record_sizes) > 1)
        self._record_bytes = dict.fromkeys(record_sizes, sum(record_sizes.values()) + padding)
        for name, array in self._contents.arrays.items():
            end = self._begins[name] + _span(array.shape, self._strides(name), array.dtype.itemsize)
            if all(array.shape) and end > size:
                raise ValueError(
                    f"the file is truncated: it has {size:,} bytes, and {name!r} ends at {end:,}"
                )

    def contents(self) -> Contents:
        return self._contents

    def read(self, name: str, box: tuple[slice, ...]) -> Array:
        dtype, strides = self._contents.arrays[name].dtype, self._strides(name)
        out = np.empty([part.stop - part.start for part in box], dtype.newbyteorder("="))
        first = self._begins[name] + sum(p.start * n for p, n in zip(box, strides, strict=True))
        if not out.ndim:
            return self._strided(first, (), [], dtype).astype(out.dtype)
        # Several steps of this axis make one read, which is neither huge nor mostly waste.
        for axis in range(out.ndim):
            useful = math.prod(out.shape[axis + 1 :]) * dtype.itemsize
            if strides[axis] <= min(2 * useful + _WORTH_A_SEEK, _LARGEST_READ):
                break
        steps = max(_LARGEST_READ // strides[axis], 1)
        leading = map(range, out.shape[:axis])
        for at in itertools.product(*leading, range(0, out.shape[axis], steps)):
            target = out[at[:-1]][at[-1] : at[-1] + steps]
            offset = first + sum(n * stride for n, stride in zip(at, strides, strict=False))
            target[...] = self._strided(offset, target.shape, strides[axis:], dtype)
        return out

    def close(self) -> None:
        self._file.close()

    def _strided(
        self, offset: int, shape: tuple[int, ...], strides: list[int], dtype: np.dtype[Any]
    ) -> Array:
        self._file.seek(offset)
        data = self._file.read(_span(shape, strides, dtype.itemsize))
        return np.ndarray(shape, dtype, data, strides=strides)

    def _strides(self, name: str) -> list[int]:
        array = self._contents.arrays[name]
        rank, item = len(array.shape), array.dtype.itemsize
        strides = [math.prod(array.shape[axis + 1 :]) * item for axis in range(rank)]
        if name in self._record_bytes:
            strides[0] = self._record_bytes[name]
        return strides


def _span(shape: tuple[int, ...], strides: list[int], item: int) -> int:
    return item + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
