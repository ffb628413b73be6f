"""What the commands that write share."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

import headrace_indexing
from headrace._cli.shared import (
    pairs,
    printable,
)

if TYPE_CHECKING:
    from headrace_indexing._lakehouse import Lakehouse


_SHOWN = 20

EngineOption = Annotated[str, typer.Option(help="'local' or 'spark'.")]
SingleWriterOption = Annotated[
    bool,
    typer.Option(
        "--single-writer", help="No other writer runs: use a store with no conditional put."
    ),
]


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=lambda time: time.isoformat()))


def print_version(version: int, as_json: bool) -> None:
    print(json.dumps({"version": version}) if as_json else f"Now at version {version}")


def lakehouse_at(dataset: str, options: list[str] | None, **settings: Any) -> Lakehouse:
    storage_options = pairs(options, "--storage-option")
    return headrace_indexing.Lakehouse(dataset, storage_options=storage_options, **settings)


def print_some(lines: list[Any]) -> None:
    for line in lines[:_SHOWN]:
        print(f"  {printable(str(line))}")
    if len(lines) > _SHOWN:
        print(f"  and {len(lines) - _SHOWN:,} more; --json lists them")
