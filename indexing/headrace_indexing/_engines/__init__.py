"""Engines only distribute work and stage its rows. What the work is lives elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from headrace._errors import HeadraceError, require, suggest

if TYPE_CHECKING:
    import pyarrow as pa

    from headrace._storage.location import Location
    from headrace_indexing._planning.tasks import Task

Item = TypeVar("Item")
Result = TypeVar("Result")


class Engine(Protocol):
    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], label: str
    ) -> list[Result]:
        """The function's results, in order. It and the items must pickle."""

    def stage(self, tasks: Sequence[Task], staging: Location) -> pa.Table:
        """Run the tasks, and make a Delta table of their rows and the levels above them.

        Returns the one row that sums up each tree, which is not in that table.
        """

    def close(self) -> None:
        """Once this returns, no task writes any more."""


def make_engine(name: str, dataset: Location, sources: Sequence[Location]) -> Engine:
    if name == "local":
        from headrace_indexing._engines.local import LocalEngine

        return LocalEngine([dataset, *sources])
    if name == "spark":
        for module in ("pyspark", "delta", "pandas"):
            require(module, "spark", "The spark engine")
        from headrace_indexing._engines.spark import SparkEngine

        return SparkEngine(dataset)
    raise HeadraceError(f"There is no engine {name!r}. {suggest(str(name), ['local', 'spark'])}")
