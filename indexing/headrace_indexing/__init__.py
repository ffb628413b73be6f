"""Headrace's writer: from array files to packs and a Delta table of statistics."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace_indexing._editing.repointing import repoint
    from headrace_indexing._exporting.zarr import export
    from headrace_indexing._ingesting.ingest import IngestResult, ingest
    from headrace_indexing._lakehouse import Lakehouse
    from headrace_indexing._regions.transaction import Transaction
    from headrace_indexing._writing.commit import ConflictError

__all__ = [
    "ConflictError",
    "IngestResult",
    "Lakehouse",
    "Transaction",
    "export",
    "ingest",
    "repoint",
]

_MODULES = {
    "ConflictError": "_writing.commit",
    "IngestResult": "_ingesting.ingest",
    "Lakehouse": "_lakehouse",
    "Transaction": "_regions.transaction",
    "export": "_exporting.zarr",
    "ingest": "_ingesting.ingest",
    "repoint": "_editing.repointing",
}


def __getattr__(name: str) -> Any:
    # On first use, so that worker processes import only what their tasks need.
    if name not in _MODULES:
        raise AttributeError(f"module 'headrace_indexing' has no attribute {name!r}")
    return getattr(import_module(f"headrace_indexing.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
