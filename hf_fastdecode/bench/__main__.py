"""Times hf_fastdecode beside stock transformers: warm, in one run, as medians, after checking each result."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

from ..commands import CommandError, best_device, positive_int
from . import beam, calls, controls, generate, grpo, jobs, mask, rivals, speculate, start, step
from .report import Row, environment, table

SUITES = {
    "step": step,
    "mask": mask,
    "beam": beam,
    "controls": controls,
    "generate": generate,
    "calls": calls,
    "jobs": jobs,
    "start": start,
    "grpo": grpo,
    "speculate": speculate,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m hf_fastdecode.bench", description=__doc__)
    suites = parser.add_subparsers(dest="suite", required=True)
    for name, suite in SUITES.items():
        options = suites.add_parser(name, help=suite.__doc__, description=suite.__doc__)
        if suite not in (jobs, start):  # whose calls each have one size
            options.add_argument(
                "--batch", type=positive_int, nargs="+", metavar="N", help="in place of the standard sizes"
            )
        if suite is not start:
            options.add_argument("--rounds", type=positive_int, default=5, metavar="N", help="of timing (%(default)s)")
        options.add_argument(
            "--json",
            nargs="?",
            const="-",
            metavar="FILE",
            help="write the results there too; alone, print them as JSON",
        )
        suite.add_options(options)
    return parser


def _run(arguments: argparse.Namespace) -> None:
    path = None if arguments.json in (None, "-") else Path(arguments.json)
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise CommandError(f"--json needs a file in a folder that exists, not {arguments.json!r}")
    device = best_device()
    transformers.logging.set_verbosity_error()
    cases = SUITES[arguments.suite].cases(arguments, device)
    setup = environment(device)
    rows: list[Row] = []
    results = {"suite": arguments.suite, "environment": setup, "results": rows}
    try:
        with torch.no_grad(), tqdm(cases, desc=arguments.suite, unit="case", leave=False) as progress:
            for case in progress:
                rows.append(case())
                setup |= rivals.versions()
                if path:
                    path.write_text(json.dumps(results, indent=1) + "\n")
    finally:  # a run that is cut short keeps what it has measured
        if rows and arguments.json == "-":
            print(json.dumps(results, indent=1))
        elif rows:
            print(", ".join(f"{name} {value}" for name, value in setup.items()), table(rows), sep="\n\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        _run(arguments)
    except (CommandError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
