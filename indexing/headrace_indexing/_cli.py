"""The `headrace` command: the reader's subcommands, and those that write."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Annotated

import typer

import headrace_indexing
from headrace._cli import DatasetArgument, JsonOption, StorageOption, app, lengths, pairs, run
from headrace._errors import HeadraceError

_SHOWN_LEFT_OUT = 10


@app.command()
def ingest(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Files, folders, globs or URLs.")
    ],
    dataset: DatasetArgument,
    var: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A variable to take; repeat for more.")
    ] = None,
    block: Annotated[
        str | None, typer.Option(metavar="DIM=N,...", help="The block's lengths.")
    ] = None,
    along: Annotated[
        str | None, typer.Option(metavar="DIM", help="The dimension to join files along.")
    ] = None,
    nodata: Annotated[
        str | None, typer.Option(metavar="NUMBER", help="The stored value of missing cells.")
    ] = None,
    tile: Annotated[
        str | None,
        typer.Option(metavar="DIM=N,...", help="Parts of a block with statistics, or 'none'."),
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A class layer with many classes; repeat for more."),
    ] = None,
    histograms: Annotated[bool, typer.Option(help="Keep a histogram in each index row.")] = True,
    engine: Annotated[str, typer.Option(help="'local' or 'spark'.")] = "local",
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Copy NetCDF, HDF5 or Zarr sources into a dataset. Run it again with more files to append.

    Example: headrace ingest 'era5/*.nc' s3://bucket/era5 --var t2m --block time=4,lat=128,lon=128
    """
    result = headrace_indexing.ingest(
        sources,
        dataset,
        variables=var,
        block=lengths(block, "--block"),
        along=along,
        engine=engine,
        storage_options=pairs(storage_option, "--storage-option"),
        nodata=None if nodata is None else _number(nodata),
        tile=False if tile == "none" else lengths(tile, "--tile"),
        classes=classes,
        histograms=histograms,
    )
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    print(
        f"Version {result.version}: {len(result.added):,} added, {len(result.skipped):,} skipped "
        f"as already taken, joined along {result.along!r}"
    )
    for name, shape in result.blocks.items():
        print(f"  {name!r} in blocks of {','.join(f'{dim}={n}' for dim, n in shape.items())}")
    for name, reason in list(result.left_out.items())[:_SHOWN_LEFT_OUT]:
        print(f"  left out {name!r}: {reason}")
    if len(result.left_out) > _SHOWN_LEFT_OUT:
        print(f"  left out {len(result.left_out) - _SHOWN_LEFT_OUT} more; --json lists them")


def _number(text: str) -> float:
    try:
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    except ValueError:
        raise HeadraceError(f"--nodata takes a number, not {text!r}.") from None


def main() -> None:
    run()
