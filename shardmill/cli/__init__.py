"""The `shardmill` command."""

import sys
from contextlib import ExitStack

__all__ = ["main"]


def main() -> None:
    with ExitStack() as stack:
        # Before Typer is imported, or the worker would not be ready for the first task.
        if sys.argv[1:2] == ["run"]:
            from shardmill.runners.local.processes import keeping_spare

            stack.enter_context(keeping_spare())
        from shardmill.cli.app import app

        app(prog_name="shardmill")
