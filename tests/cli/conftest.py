import pytest
from typer.testing import CliRunner

from shardmill.cli.app import app


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)

    def cli(*arguments, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert "Traceback" not in result.output
        return result

    return cli


@pytest.fixture
def table_of():
    """The indented lines under a title, as lists of cells by their first cell."""

    def table_of(text, title):
        lines = text[text.index(title) :].split("\n\n")[0].splitlines()[1:]
        rows = [[cell.strip() for cell in line.split("  ") if cell.strip()] for line in lines]
        return {row[0]: row[1:] for row in rows}

    return table_of
