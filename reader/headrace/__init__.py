"""Headrace's reader: SQL over a tensor lakehouse, streamed into NumPy or PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headrace._errors import HeadraceError, HeadraceWarning

if TYPE_CHECKING:
    from headrace._dataset import Dataset, open
    from headrace._selection import Selection, load_selection, mix

__all__ = [
    "Dataset",
    "HeadraceError",
    "HeadraceWarning",
    "Selection",
    "load_selection",
    "mix",
    "open",
]

# Imported here so that a fork is noticed, even one before the first `open`.
import_module("headrace._storage.process")


def __getattr__(name: str) -> Any:
    # On first use, so that ingest workers do not pay for the SQL parser.
    if name not in __all__:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    module = "_dataset" if name in ("Dataset", "open") else "_selection"
    return getattr(import_module(f"headrace.{module}"), name)


def __dir__() -> list[str]:
    return __all__
