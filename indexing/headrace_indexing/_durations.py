"""Lengths of time as people write them."""

from __future__ import annotations

import re
from datetime import timedelta

from headrace._errors import HeadraceError

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


def parse_duration(length: str | timedelta) -> float:
    """In seconds. There is no `m`, which one user means as minutes and the next as months."""
    if isinstance(length, timedelta) and length >= timedelta(0):
        return length.total_seconds()
    match = re.fullmatch(r"0|([0-9]{1,6}) ?(s|min|h|d|w)", str(length).strip())
    if not match:
        raise HeadraceError(f"{length!r} is not a length of time such as 4w, 30d, 12h, 5min or 0.")
    return int(match[1]) * _SECONDS[match[2]] if match[1] else 0
