"""Carry out a placement, on an array or on a picture's bytes."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

import numpy as np

from headrace._arrays import Array
from headrace._errors import require
from headrace._format.codecs import Codec
from headrace._format.picture_codecs import decode_picture, overhang
from headrace._loader.geometry import Placement
from headrace._units import MIB

# JPEG has scales between these too, but they are slower than decoding in full.
_SHRINKS = (8, 4, 2)
_OPENCV_TYPES = frozenset("BHhfd")
_ROOM_BYTES = 4 * MIB
_this_thread = threading.local()


@cache
def opencv() -> Any:
    return require("cv2", "pictures", "Resizing")


def resample(cells: Array, axes: tuple[int, int], to: Placement, smooth: bool, out: Array) -> None:
    """`axes` are those of the rows and the columns. `out` is C-contiguous."""
    if axes != (0, 1):
        cells, out = np.moveaxis(cells, axes, (0, 1)), np.moveaxis(out, axes, (0, 1))
    rows, columns = cells.shape[:2]
    box = cells[_span(to.top, to.height, rows), _span(to.left, to.width, columns)]
    if box.shape == out.shape:
        out[...] = box
    elif not smooth:
        down, across = (_nearest(box.shape[axis], out.shape[axis]) for axis in (0, 1))
        out[...] = box[down].take(across, 1)
    elif box.shape[2:] == (3,) and box.dtype == np.uint8 and out.flags.c_contiguous:
        _interpolate(box, out)
    else:
        _interpolate_planes(box, out)


def resample_picture(
    codec: Codec, data: Array, size: tuple[int, int], to: Placement, smooth: bool, out: Array
) -> None:
    """A JPEG is decoded no larger than it need be."""
    shrink = 1
    if smooth and codec["id"] == "jpeg":
        most = min(to.height / to.rows, to.width / to.columns)
        shrink = next((factor for factor in _SHRINKS if factor <= most), 1)
    if not hasattr(_this_thread, "room"):
        _this_thread.room = np.empty(_ROOM_BYTES, np.uint8)
    pixels = decode_picture(codec, data, size, shrink, _this_thread.room)
    if shrink > 1:
        above, before = overhang(codec, size, shrink)
        box = to.top + above, to.left + before, to.height, to.width
        top, left, height, width = (length / shrink for length in box)
        to = Placement(top, left, height, width, to.rows, to.columns)
    resample(pixels, (0, 1), to, smooth, out)


def _span(start: float, length: float, size: int) -> slice:
    """To whole cells, of which there is at least one."""
    first = min(int(start + 0.5), size - 1)
    return slice(first, max(int(start + length + 0.5), first + 1))


def _nearest(size: int, wanted: int) -> Array:
    """The cell under each new cell's centre."""
    return np.arange(1, 2 * wanted, 2) * size // (2 * wanted)


def _interpolate(box: Array, out: Array) -> None:
    library, (rows, columns) = opencv(), out.shape[:2]
    down, across = box.shape[0] / rows, box.shape[1] / columns
    # Bilinear interpolation alone would pass over too many cells.
    if min(down, across) >= 2 or max(down, across) >= 3:
        smaller = min(columns, box.shape[1]), min(rows, box.shape[0])
        box = library.resize(box, smaller, interpolation=library.INTER_AREA)
    library.resize(box, (columns, rows), out, interpolation=library.INTER_LINEAR)


def _interpolate_planes(box: Array, out: Array) -> None:
    dtype = out.dtype if out.dtype.char in _OPENCV_TYPES else np.dtype(np.float64)
    plane = np.empty(out.shape[:2], dtype)
    for others in np.ndindex(out.shape[2:]):
        _interpolate(np.ascontiguousarray(box[:, :, *others], dtype), plane)
        out[:, :, *others] = plane if out.dtype.kind in ("f", dtype.kind) else np.rint(plane)
