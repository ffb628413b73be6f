"""What an inspection can find."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from headrace._errors import HeadraceError, suggest

CHECKS = (
    "missing-steps",
    "missing-regions",
    "constant-steps",
    "constant-regions",
    "infinities",
    "gaps",
    "outliers",
    "duplicates",
    "imbalance",
)
# Sound data often has the others: land under a sea temperature, or a file that is late.
USUALLY_FAULTS = ("missing-steps", "infinities")
MOST_PLACES = 10


@dataclass(frozen=True)
class Place:
    text: str
    # Boxes of positions, as {dimension: [start, stop]}. Copies of each other have one each.
    boxes: list[dict[str, list[int]]]


@dataclass(frozen=True)
class Finding:
    check: str
    # A variable, a column or a dimension.
    subject: str
    # Of what the message counts. It rises when the matter gets worse.
    count: int
    message: str
    # The first few.
    places: list[Place]


def checks_named(names: Iterable[str]) -> tuple[str, ...]:
    """From names, comma-separated lists of them, "any" or "none"."""
    wanted = {part.strip() for name in names for part in name.split(",")}
    for name in sorted(wanted - {*CHECKS, "any", "none"}):
        hint = suggest(name, (*CHECKS, "any", "none"))
        raise HeadraceError(f"There is no check {name!r}. {hint}")
    return tuple(check for check in CHECKS if wanted & {check, "any"})


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
