"""Prints the table of docs/performance.md. Each measurement goes to standard error."""

import argparse

from benchmarks import workloads
from benchmarks.runner import Runner
from tests.servers import Missing

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", help=f"some of: {', '.join(workloads.WORKLOADS)}")
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--seconds", type=float, default=10)
parser.add_argument("--inside-namespace", action="store_true", help=argparse.SUPPRESS)
arguments = parser.parse_args()
for name in set(arguments.names) - workloads.WORKLOADS.keys():
    parser.error(f"there is no workload {name!r}")

run = Runner(arguments.runs, arguments.seconds)
if arguments.inside_namespace:
    workloads.capped_link(run)
else:
    run.measure("prepare")
    print("| Workload | Headrace | Beside | Result | Target |\n|---|---|---|---|---|", flush=True)
    try:
        for name in arguments.names or workloads.WORKLOADS:
            workloads.WORKLOADS[name](run)
    except Missing as error:
        raise SystemExit(str(error)) from None
