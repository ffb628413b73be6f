"""Headrace's writer: from array files to packs and a Delta table of statistics."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace_indexing._ingest import IngestResult, ingest

__all__ = ["IngestResult", "ingest"]


def __getattr__(name: str) -> Any:
    # On first use, so that worker processes import only what their tasks need.
    if name not in __all__:
        raise AttributeError(f"module 'headrace_indexing' has no attribute {name!r}")
    return getattr(import_module("headrace_indexing._ingest"), name)


def __dir__() -> list[str]:
    return __all__
