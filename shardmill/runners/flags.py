"""The flags that a run passes on to its runner."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from shardmill.core.errors import SpecError, did_you_mean

# Never passed on, but a flag that nobody knows is most often one of these, misspelt.
_RUN_FLAGS = ("--append", "--overwrite", "--workers")


class FlagParser(argparse.ArgumentParser):
    """Knows Beam's flags. A runner adds its own."""

    def __init__(self) -> None:
        from apache_beam.options.pipeline_options import PipelineOptions  # Slow to import.

        super().__init__(add_help=False, allow_abbrev=False, conflict_handler="resolve")
        for options in PipelineOptions.__subclasses__():
            options._add_argparse_args(self)

    add_value_provider_argument = argparse.ArgumentParser.add_argument

    def error(self, message: str) -> NoReturn:
        raise SpecError(message)

    def checked(self, given: Sequence[str]) -> list[str]:
        """The flags in Beam's spelling. Beam itself would ignore one that it does not know."""
        flags = [self._spelling(flag) for flag in given]
        for stray in self.parse_known_args(flags)[1]:
            if not stray.startswith("-"):
                raise SpecError(f"unexpected argument {stray!r}")
            name = stray.partition("=")[0]
            hint = did_you_mean(name, [*_RUN_FLAGS, *self._option_string_actions])
            hint = f"; {hint}" if hint.endswith("?") else ""
            raise SpecError(f"this runner has no flag {name}{hint}")
        return flags

    def _spelling(self, flag: str) -> str:
        name, equals, value = flag.partition("=")
        beams = "--" + name[2:].replace("-", "_")
        is_known = name.startswith("--") and beams in self._option_string_actions
        return beams + equals + value if is_known else flag
