"""The `headrace` command: the reader's subcommands, and those that write."""

from importlib import import_module

from headrace._cli.shared import app
from headrace._cli.shared import run as main

__all__ = ["app", "main"]

# Importing a module adds its commands, and `--help` lists them in this order.
_MODULES = {
    "headrace._cli": ("info", "query", "inspect", "bench"),
    __name__: ("view", "select", "export", "ingest", "edit", "versions", "upkeep", "jobs"),
}
for package, names in _MODULES.items():
    for name in names:
        import_module(f"{package}.{name}")
