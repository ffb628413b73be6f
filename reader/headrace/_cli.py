"""The reader's commands, and what all commands share."""

from __future__ import annotations

import json
import math
import os
import sys
import warnings
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import headrace
from headrace._errors import HeadraceError
from headrace._units import format_bytes

if TYPE_CHECKING:
    from headrace._selection import Selection

_SHOWN_ROWS = 20

app = typer.Typer(
    name="headrace",
    help="A tensor lakehouse: index array files, and query them with SQL.\n\n"
    "Example: headrace ingest 'era5/*.nc' s3://bucket/era5\n\n"
    'Example: headrace query s3://bucket/era5 "max(tp) > 0.02" --window time=4,lat=128,lon=128',
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

DatasetArgument = Annotated[str, typer.Argument(metavar="DATASET", help="A folder or URL.")]
VersionOption = Annotated[
    str | None, typer.Option(help="A version's number, a tag or a time (default: the latest).")
]
BranchOption = Annotated[str | None, typer.Option(metavar="NAME", help="Default: main.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
WindowOption = Annotated[
    str | None, typer.Option(metavar="DIM=N,...", help="The window's lengths.")
]
SqlArgument = Annotated[str, typer.Argument(metavar="SQL", help="A condition, or a whole SELECT.")]
StrideOption = Annotated[str | None, typer.Option(metavar="DIM=N,...", help="Default: the window.")]
StepOption = Annotated[
    str | None, typer.Option(metavar="DIM=N,...", help="Take every nth position.")
]
OffsetOption = Annotated[str | None, typer.Option(metavar="DIM=N,...", help="Where windows begin.")]
EdgesOption = Annotated[str, typer.Option(help="'shift' adds windows that cover the far borders.")]
GapsOption = Annotated[str, typer.Option(help="'allow' keeps windows that span missing steps.")]
TableOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME=PATH", help="A CSV, Parquet or Delta table.")
]
ParamOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="For :NAME: a number, text, a JSON list, or @FILE."),
]
StorageOption = Annotated[
    list[str] | None,
    typer.Option("--storage-option", metavar="NAME=VALUE", help="Such as endpoint_url=URL."),
]
AllowOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PREFIX", help="Where files in place, or blocks in Cassandra, may be read."
    ),
]


def run() -> None:
    """Run a command, and print what is raised on purpose without a traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app()
    except HeadraceError as error:
        sys.exit(f"Error: {error}")


def pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    found = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals or not name.strip() or name.strip() in found:
            raise HeadraceError(f"{flag} takes NAME=VALUE, with each name once.")
        found[name.strip()] = value.strip()
    return found


def lengths(text: str | None, flag: str) -> dict[str, int]:
    try:
        return {dim: int(n) for dim, n in pairs(text.split(",") if text else [], flag).items()}
    except (ValueError, HeadraceError):
        raise HeadraceError(f"{flag} takes lengths such as time=4,lat=128; got {text!r}.") from None


def query_options(
    stride: str | None,
    step: str | None,
    offset: str | None,
    edges: str,
    gaps: str,
    tables: list[str] | None,
    params: list[str] | None,
) -> Any:
    """The keyword arguments of `Dataset.query`, from their flags."""
    spacing = {"stride": stride, "step": step, "offset": offset}
    return {
        **{name: lengths(text, f"--{name}") for name, text in spacing.items()},
        "edges": edges,
        "gaps": gaps,
        "tables": pairs(tables, "--table"),
        "params": {name: _parameter(text) for name, text in pairs(params, "--param").items()},
    }


def _parameter(text: str) -> Any:
    try:
        text = Path(text[1:]).read_text("utf-8-sig") if text.startswith("@") else text
    except (OSError, UnicodeDecodeError) as error:
        raise HeadraceError(f"Cannot read the parameter in {text[1:]}: {error}") from None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


@app.command()
def info(
    dataset: DatasetArgument,
    version: VersionOption = None,
    branch: BranchOption = None,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Describe a dataset, from the root of its index.

    Example: headrace info s3://bucket/era5
    """
    from headrace._describe import describe

    options = pairs(storage_option, "--storage-option")
    found = describe(headrace.open(dataset, version, options, branch=branch)._index)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    print(f"{found['dataset']}, version {found['version']}, growing along {found['along']}")
    print(f"Blocks are in {printable(found['blocks_in'])}\n" if found["blocks_in"] else "")
    print_table(
        ["dimension", "size", "first", "last"],
        [
            [dim, axis["size"], axis["first"], axis["last"]]
            if axis["size"] is not None
            else [dim, f"{axis['smallest']} to {axis['largest']}", None, None]
            for dim, axis in found["dimensions"].items()
        ],
    )
    print()
    print_table(
        ["variable", "dimensions", "type", "block", "min", "max", "missing", "stored"],
        [
            [
                name,
                ", ".join(facts["dims"]),
                facts["dtype"],
                "a picture"
                if "picture" in facts["attrs"]
                else " x ".join(map(str, facts["block"])),
                facts["min"],
                facts["max"],
                f"{facts['missing'] / max(facts['cells'], 1):.1%}",
                format_bytes(facts["stored_bytes"]),
            ]
            for name, facts in found["variables"].items()
        ],
    )
    if columns := found.get("columns"):
        print()
        print_table(
            ["column", "type", "stored"],
            [[name, of["type"], format_bytes(of["stored_bytes"])] for name, of in columns.items()],
        )


@app.command()
def query(
    dataset: DatasetArgument,
    sql: SqlArgument,
    window: WindowOption = None,
    stride: StrideOption = None,
    step: StepOption = None,
    offset: OffsetOption = None,
    edges: EdgesOption = "drop",
    gaps: GapsOption = "skip",
    table: TableOption = None,
    param: ParamOption = None,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Print what deciding would read, and read nothing.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Print the plan, not the windows.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option(help="Write every window to a .parquet or .csv file.")
    ] = None,
    version: VersionOption = None,
    branch: BranchOption = None,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
    allow: AllowOption = None,
) -> None:
    """List the windows that match some SQL.

    Example: headrace query era5 "max(tp) > 0.02" --window time=4,lat=128,lon=128 --explain
    """
    if output is not None and output.suffix.lower() not in (".parquet", ".csv"):
        raise HeadraceError(f"--output takes a .parquet or .csv file, not {output}.")
    options = pairs(storage_option, "--storage-option")
    opened = headrace.open(dataset, version, options, branch=branch, allow=allow)
    asked = query_options(stride, step, offset, edges, gaps, table, param)
    if estimate:
        text = opened.explain(sql, lengths(window, "--window"), **asked)
        print(json.dumps({"version": opened.version, "explain": text}) if as_json else text)
        return
    selection = opened.query(sql, lengths(window, "--window"), **asked)
    if output is not None:
        _write_table(selection.to_arrow(), output)
    if as_json:
        print_selection(selection, with_plan=explain, with_rows=output is None and not explain)
        return
    if explain or not len(selection):
        print(selection.explain())
    if output is not None:
        print(f"Wrote {len(selection):,} windows to {output}")
    elif len(selection) and not explain:
        from headrace._query.table import window_table

        shown = window_table(selection._plan, _SHOWN_ROWS)
        print_table(shown.column_names, [list(row.values()) for row in shown.to_pylist()])
        more = " (--output writes them all)" if len(selection) > len(shown) else ""
        print(f"{len(selection):,} windows{more}")


@app.command()
def bench(
    dataset: DatasetArgument,
    sql: Annotated[str, typer.Option(help="The query to stream.")] = "SELECT * FROM windows",
    window: Annotated[
        str | None, typer.Option(metavar="DIM=N,...", help="Default: a block.")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Windows in a batch.")] = 32,
    memory: Annotated[str, typer.Option(metavar="SIZE", help="The loader's bound.")] = "1GiB",
    seconds: Annotated[float, typer.Option(help="For each of the three measurements.")] = 5.0,
    version: VersionOption = None,
    branch: BranchOption = None,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
    allow: AllowOption = None,
) -> None:
    """Measure shuffled streaming from here, and say what limits it.

    Example: headrace bench s3://bucket/era5 --window time=4,lat=128,lon=128
    """
    from headrace._rates import block_window, measure

    options = pairs(storage_option, "--storage-option")
    opened = headrace.open(dataset, version, options, branch=branch, allow=allow)
    selection = opened.query(sql, lengths(window, "--window") or block_window(opened))
    found = measure(selection.to_numpy(batch_size, shuffle=True, memory=memory), seconds)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    for name in ("streaming", "transport_alone", "decoding_alone"):
        print(f"{name.replace('_', ' '):<16}{format_bytes(found[name]):>10}/s")
    print(f"All in delivered bytes. Streaming fetched {format_bytes(found['fetched'])}/s.")
    print(f"Limited by {found['limit']}: {found['advice']}")


def print_selection(selection: Selection, *, with_plan: bool, with_rows: bool) -> None:
    found: dict[str, Any] = {"version": selection.version, "windows": len(selection)}
    if with_plan:
        found["explain"] = selection.explain()
    if with_rows:
        rows = selection.to_arrow().to_pylist()
        found["rows"] = [{name: _plain(value) for name, value in row.items()} for row in rows]
    print(json.dumps(found))


def _plain(value: Any) -> Any:
    """JSON has no times, durations or infinities."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, date):
        return value.isoformat()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _write_table(table: Any, path: Path) -> None:
    import pyarrow as pa
    from pyarrow import csv, parquet

    from headrace._storage.location import Location

    sink = pa.BufferOutputStream()
    (csv.write_csv if path.suffix.lower() == ".csv" else parquet.write_table)(table, sink)
    Location.parse(os.path.abspath(path)).write(memoryview(sink.getvalue()))


def printable(text: str) -> str:
    """Names come from files, and must not drive the terminal."""
    return text if text.isprintable() else repr(text)


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    def text(value: Any) -> str:
        shown = "" if value is None else f"{value:.7g}" if isinstance(value, float) else str(value)
        return printable(shown)

    lines = [list(map(text, row)) for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
