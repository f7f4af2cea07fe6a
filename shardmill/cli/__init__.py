"""The `shardmill` command."""

__all__ = ["main"]


def main() -> None:
    from shardmill.cli.app import app

    app(prog_name="shardmill")
