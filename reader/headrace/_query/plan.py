"""A query with its verdicts: all that a selection consists of."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import xxhash

from headrace._format.manifest import Variable
from headrace._index.tree import Index
from headrace._lazy import cached_property
from headrace._query.bind import bind
from headrace._query.expression import Query, variables_of
from headrace._query.layout import Layout, lay_out
from headrace._query.planner import Report, decide
from headrace._query.runs import Runs
from headrace._reading.overlaps import Lookup
from headrace._storage.fetcher import Fetcher


@dataclass(frozen=True)
class Request:
    """What the user asked, as JSON can hold it."""

    sql: str
    window: dict[str, int]
    stride: dict[str, int]
    params: dict[str, Any]
    gaps: str


class Plan:
    def __init__(self, index: Index, request: Request, verdicts: str | None = None) -> None:
        self.index, self.request = index, request
        if verdicts is not None:
            self.verdicts = verdicts

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.index, self.request, self.verdicts)

    @cached_property
    def query(self) -> Query:
        return bind(self.request.sql, self.index.manifest, self.request.params)

    @cached_property
    def layout(self) -> Layout:
        request = self.request
        return lay_out(
            self.index.manifest, self.query, request.window, request.stride, request.gaps
        )

    @cached_property
    def verdicts(self) -> str:
        """The planner's result as text. The first use plans."""
        with self.lookup() as lookup:
            windows, report = decide(lookup, self.layout.terms)
        runs = base64.b64encode(windows.to_bytes()).decode()
        return json.dumps({"windows": runs, "report": asdict(report)})

    @cached_property
    def windows(self) -> Runs:
        return Runs.from_bytes(base64.b64decode(json.loads(self.verdicts)["windows"]))

    @cached_property
    def report(self) -> Report:
        return Report(**json.loads(self.verdicts)["report"])

    @property
    def fetched_variables(self) -> list[Variable]:
        """Those that a batch is made from."""
        names = [*self.query.tensors.values(), *variables_of(self.query.scalars.values())]
        return [self.index.manifest.variables[name] for name in dict.fromkeys(names)]

    @cached_property
    def question(self) -> str:
        """Identifies the dataset and the query, but not the version."""
        text = json.dumps([self.index.manifest.id, asdict(self.request)], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(text.encode())

    @contextmanager
    def lookup(self) -> Iterator[Lookup]:
        with Fetcher(self.index.location) as fetcher:
            yield Lookup(self.index, fetcher, self.layout.grid)
