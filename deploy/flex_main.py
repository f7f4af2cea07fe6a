"""A Flex Template's entry point. Dataflow passes it metadata.json's parameters and Beam's flags."""

import argparse
import json
import logging
import sys

import shardmill
from shardmill.runners.flags import FlagParser


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--spec", required=True)
    parser.add_argument("--variables", type=json.loads)
    parser.add_argument("--append")
    parser.add_argument("--overwrite", choices=["true", "false"])
    own, rest = parser.parse_known_args(arguments)
    # The service may add flags that this version of Beam does not know.
    unknown = FlagParser().parse_known_args(rest)[1]
    shardmill.run(
        own.spec,
        runner="dataflow",
        variables=own.variables,
        append=own.append or None,
        overwrite=own.overwrite == "true",
        beam_args=[flag for flag in rest if flag not in unknown],
    )


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    main(sys.argv[1:])
