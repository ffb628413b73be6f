"""A dataset in brief, from its manifest and its roots."""

from __future__ import annotations

import math
from typing import Any

from headrace._format import times
from headrace._format.manifest import Manifest
from headrace._index.tree import Index
from headrace._storage.fetcher import Fetcher


def describe(index: Index) -> dict[str, Any]:
    """As JSON can hold it."""
    manifest, variables = index.manifest, {}
    with Fetcher(index.location) as fetcher:
        for name, variable in manifest.variables.items():
            (root,) = index.root(fetcher, variable)
            cells = math.prod(manifest.shape(variable))
            variables[name] = {
                "dims": variable.dims,
                "dtype": variable.dtype,
                "nodata": variable.nodata,
                "block": variable.block,
                "cells": cells,
                "missing": cells - int(root["valid"]),
                "min": _plain(root["min"].item()),
                "max": _plain(root["max"].item()),
                "blocks": int(root["blocks"]),
                "stored_bytes": int(root["bytes"]),
                "attrs": variable.attrs,
            }
    return {
        "dataset": str(index.location),
        "branch": index.branch,
        "version": index.snapshot.version,
        "along": manifest.along,
        "dimensions": {dim: _dimension(manifest, dim) for dim in manifest.sizes},
        "variables": variables,
    }


def _dimension(manifest: Manifest, dim: str) -> dict[str, Any]:
    size, labels = manifest.sizes[dim], manifest.time_of(dim) or manifest.coordinates.get(dim)
    ends: list[Any] = [0, size - 1]
    if labels is not None:
        values = labels.values[[0, -1]]
        ends = times.to_text(values, labels.calendar) if labels.calendar else values.tolist()
    calendar = labels and labels.calendar
    return {"size": size, "first": _plain(ends[0]), "last": _plain(ends[1]), "calendar": calendar}


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
