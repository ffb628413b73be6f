"""The commands for versions and upkeep."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import headrace_indexing
from headrace._cli import (
    AllowOption,
    BranchOption,
    DatasetArgument,
    JsonOption,
    StorageOption,
    VersionOption,
    app,
    lengths,
    pairs,
    print_table,
    printable,
)
from headrace._errors import HeadraceError
from headrace._units import format_bytes

if TYPE_CHECKING:
    from headrace_indexing._lakehouse import Lakehouse
    from headrace_indexing._upkeep.vacuum import VacuumResult
    from headrace_indexing._upkeep.verify import VerifyResult

_SHOWN = 20
_A_VERSION = "A number, a tag or a time."

EngineOption = Annotated[str, typer.Option(help="'local' or 'spark'.")]
SingleWriterOption = Annotated[
    bool,
    typer.Option(
        "--single-writer", help="No other writer runs: use a store with no conditional put."
    ),
]
NameArgument = Annotated[str | None, typer.Argument(metavar="[NAME]", help="Leave out to list.")]
DeleteOption = Annotated[bool, typer.Option("--delete", help="Remove the name.")]


@app.command()
def log(
    dataset: DatasetArgument,
    limit: Annotated[int, typer.Option(help="The most commits to show; 0 for all.")] = _SHOWN,
    branch: BranchOption = None,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """List the commits, newest first.

    Example: headrace log s3://bucket/era5
    """
    commits = _lakehouse(dataset, storage_option, branch=branch).log(limit or None)
    if as_json:
        print_json(list(map(asdict, commits)))
        return
    rows = []
    for commit in commits:
        given = {name: v for name, v in commit.options.items() if v and name != "sources"}
        words = [f"{name}={value}" for name, value in given.items()]
        if commit.sources:
            more = f" and {commit.source_count - 1:,} more" * (commit.source_count > 1)
            words.insert(0, commit.sources[0] + more)
        if commit.origin:
            words = [f"version {commit.origin[1]} of {commit.origin[0]}"]
        notes = ", ".join(commit.tags + ["(vacuumed)"] * commit.vacuumed)
        time = f"{commit.time:%Y-%m-%d %H:%M:%S}"
        rows.append([commit.version, time, notes, commit.operation, " ".join(words)])
    print_table(["version", "time (UTC)", "tags", "operation", ""], rows)


@app.command()
def diff(
    dataset: DatasetArgument,
    old: Annotated[str, typer.Argument(metavar="OLD", help=_A_VERSION)],
    new: Annotated[str | None, typer.Argument(metavar="[NEW]", help="Default: the latest.")] = None,
    branch: BranchOption = None,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Say which steps, variables and sources differ between two versions.

    Example: headrace diff s3://bucket/era5 paper-2024
    """
    found = asdict(_lakehouse(dataset, storage_option, branch=branch).diff(old, new))
    if as_json:
        print_json(found)
        return
    found["sizes"] = [f"{dim}: {a} -> {b}" for dim, (a, b) in found["sizes"].items()]
    for name, lines in found.items():
        if lines:
            print(name.replace("_", " ").capitalize())
            _print_some(lines)
    if not any(found.values()):
        print("The two versions have the same steps, variables and sources.")


@app.command()
def tag(
    dataset: DatasetArgument,
    name: NameArgument = None,
    version: VersionOption = None,
    delete: DeleteOption = False,
    branch: BranchOption = None,
    single_writer: SingleWriterOption = False,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Name a version so that it is kept for ever, or list the tags.

    Example: headrace tag s3://bucket/era5 paper-2024 --version 412
    """
    lakehouse = _lakehouse(dataset, storage_option, branch=branch, single_writer=single_writer)
    if delete:
        lakehouse.delete_tag(_needed(name))
    elif name is not None:
        lakehouse.tag(name, version)
    rows = [[own, *at] for own, at in lakehouse.tags().items() if delete or name in (None, own)]
    _print_rows(["tag", "branch", "version"], rows, as_json)


@app.command()
def branch(
    dataset: DatasetArgument,
    name: NameArgument = None,
    version: VersionOption = None,
    parent: Annotated[
        str | None, typer.Option(metavar="NAME", help="The branch that it leaves. Default: main.")
    ] = None,
    fast_forward: Annotated[
        bool, typer.Option("--fast-forward", help="Make its latest version its parent's too.")
    ] = False,
    delete: DeleteOption = False,
    single_writer: SingleWriterOption = False,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Start a branch with no copy of the data, fast-forward main to it, or list the branches.

    Example: headrace branch s3://bucket/era5 trial
    """
    lakehouse = _lakehouse(dataset, storage_option, branch=parent, single_writer=single_writer)
    if fast_forward + delete + (version is not None) > 1:
        raise HeadraceError("Give only one of --version, --fast-forward and --delete.")
    if fast_forward:
        print_version(lakehouse.fast_forward(_needed(name)), as_json)
        return
    if delete:
        lakehouse.delete_branch(_needed(name))
    elif name is not None:
        lakehouse.branch(name, version)
    _print_rows(["branch", "table"], list(map(list, lakehouse.branches().items())), as_json)


@app.command()
def restore(
    dataset: DatasetArgument,
    version: Annotated[str, typer.Argument(metavar="VERSION", help=_A_VERSION)],
    branch: BranchOption = None,
    single_writer: SingleWriterOption = False,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Commit an earlier version's content as the next version.

    Example: headrace restore s3://bucket/era5 411
    """
    lakehouse = _lakehouse(dataset, storage_option, branch=branch, single_writer=single_writer)
    print_version(lakehouse.restore(version), as_json)


@app.command()
def delete(
    dataset: DatasetArgument,
    where: Annotated[str, typer.Argument(metavar="SQL", help="A condition that selects steps.")],
    forget: Annotated[
        bool, typer.Option("--forget", help="Let files with no step left be ingested again.")
    ] = False,
    branch: BranchOption = None,
    engine: EngineOption = "local",
    allow: AllowOption = None,
    single_writer: SingleWriterOption = False,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Delete samples, or steps of the growing dimension. Old versions keep them until a vacuum.

    Example: headrace delete s3://bucket/era5 "time < '1979-01-01'"
    """
    settings = {"branch": branch, "engine": engine, "allow": allow, "single_writer": single_writer}
    print_version(
        _lakehouse(dataset, storage_option, **settings).delete(where, forget=forget), as_json
    )


@app.command()
def update(
    dataset: DatasetArgument,
    where: Annotated[str, typer.Argument(metavar="SQL", help="A condition that selects samples.")],
    values: Annotated[
        list[str],
        typer.Option("--set", metavar="COLUMN=VALUE", help="No value is NULL; repeat for more."),
    ],
    branch: BranchOption = None,
    engine: EngineOption = "local",
    allow: AllowOption = None,
    single_writer: SingleWriterOption = False,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Correct the labels or other metadata of a collection's samples.

    Example: headrace update photos "key = 'cat/7.jpg'" --set label=dog
    """
    from headrace_indexing._samples.operations import Typed

    typed = {}
    for name, mark, text in (value.partition("=") for value in values):
        if not mark or name in typed:
            raise HeadraceError("--set takes COLUMN=VALUE, once for each column.")
        typed[name] = Typed(text)
    settings = {"branch": branch, "engine": engine, "allow": allow, "single_writer": single_writer}
    print_version(_lakehouse(dataset, storage_option, **settings).update(where, typed), as_json)


@app.command()
def compact(
    dataset: DatasetArgument,
    branch: BranchOption = None,
    engine: EngineOption = "local",
    allow: AllowOption = None,
    single_writer: SingleWriterOption = False,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Merge short blocks, small packs and small index files.

    Example: headrace compact s3://bucket/era5
    """
    settings = {"branch": branch, "engine": engine, "allow": allow, "single_writer": single_writer}
    print_version(_lakehouse(dataset, storage_option, **settings).compact(), as_json)


@app.command()
def reblock(
    dataset: DatasetArgument,
    block: Annotated[
        str | None, typer.Option(metavar="DIM=N,...", help="Default: as now, lined up again.")
    ] = None,
    var: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this variable; repeat for more.")
    ] = None,
    branch: BranchOption = None,
    engine: EngineOption = "local",
    allow: AllowOption = None,
    single_writer: SingleWriterOption = False,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Store the values again in blocks of another shape.

    Example: headrace reblock s3://bucket/era5 --block time=24,lat=64,lon=64
    """
    settings = {"branch": branch, "engine": engine, "allow": allow, "single_writer": single_writer}
    lakehouse = _lakehouse(dataset, storage_option, **settings)
    print_version(lakehouse.reblock(lengths(block, "--block"), var), as_json)


@app.command()
def verify(
    dataset: DatasetArgument,
    version: VersionOption = None,
    since: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Only what is new since this version.")
    ] = None,
    data: Annotated[bool, typer.Option(help="Read every block, not just the index.")] = True,
    branch: BranchOption = None,
    engine: EngineOption = "local",
    allow: AllowOption = None,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Check checksums, statistics against values, and the index's levels against each other.

    Example: headrace verify s3://bucket/era5 --since 411
    """
    lakehouse = _lakehouse(dataset, storage_option, branch=branch, engine=engine, allow=allow)
    print_verified(lakehouse.verify(version, since=since, data=data), as_json)


@app.command()
def vacuum(
    dataset: DatasetArgument,
    keep: Annotated[
        str, typer.Option(metavar="TIME", help="Keep the versions that were current within this.")
    ] = "30d",
    delete: Annotated[bool, typer.Option("--delete", help="Without it, only report.")] = False,
    engine: EngineOption = "local",
    allow: AllowOption = None,
    single_writer: SingleWriterOption = False,
    as_json: JsonOption = False,
    storage_option: StorageOption = None,
) -> None:
    """Find the files that no branch, tag, recent version or running job needs.

    Example: headrace vacuum s3://bucket/era5 --keep 90d --delete
    """
    settings = {"engine": engine, "allow": allow, "single_writer": single_writer}
    lakehouse = _lakehouse(dataset, storage_option, **settings)
    print_vacuumed(lakehouse.vacuum(keep, delete=delete), as_json)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=lambda time: time.isoformat()))


def print_version(version: int, as_json: bool) -> None:
    print(json.dumps({"version": version}) if as_json else f"Now at version {version}")


def print_verified(result: VerifyResult, as_json: bool) -> None:
    if as_json:
        print_json({"ok": result.ok, **asdict(result)})
    else:
        print(
            f"Version {result.version}: checked {result.rows:,} rows and {result.blocks:,} blocks"
        )
        _print_some(result.problems)
    if not result.ok:
        raise HeadraceError(
            f"Version {result.version} has {len(result.problems):,} problems. `headrace restore` "
            "goes back to a sound version, and `headrace delete --forget` lets files come again."
        )


def print_vacuumed(result: VacuumResult, as_json: bool) -> None:
    if as_json:
        print_json(asdict(result))
        return
    count = sum(map(len, result.versions.values()))
    what = f"{count:,} versions and {len(result.files):,} files ({format_bytes(result.bytes)})"
    print(f"Removed {what}" if result.deleted else f"Would remove {what}; --delete does it")


def _lakehouse(dataset: str, options: list[str] | None, **settings: Any) -> Lakehouse:
    storage_options = pairs(options, "--storage-option")
    return headrace_indexing.Lakehouse(dataset, storage_options=storage_options, **settings)


def _needed(name: str | None) -> str:
    if name is None:
        raise HeadraceError("Give the NAME after the dataset.")
    return name


def _print_rows(header: list[str], rows: list[list[Any]], as_json: bool) -> None:
    if as_json:
        print_json([dict(zip(header, row, strict=True)) for row in rows])
    else:
        print_table(header, rows)


def _print_some(lines: list[Any]) -> None:
    for line in lines[:_SHOWN]:
        print(f"  {printable(str(line))}")
    if len(lines) > _SHOWN:
        print(f"  and {len(lines) - _SHOWN:,} more; --json lists them")
