"""Runs a command with every transformers model patched, in its child processes too, and returns its exit status."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

NOT_EXECUTABLE, NOT_FOUND = 126, 127  # as in a shell


def _become(command: list[str], environment: dict[str, str]) -> int:
    """Replaces this process where the system can, so that signals and the exit status are the command's own."""
    if os.name != "posix":
        return subprocess.call(command, env=environment)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m hf_fastdecode.run", usage="%(prog)s COMMAND [ARGUMENT ...]", description=__doc__
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py")
    command = parser.parse_args(argv).command
    command = command[1:] if command[:1] == ["--"] else command
    if not command or not command[0]:
        parser.error("a command is needed")
    paths = [str(Path(__file__).resolve().with_name("startup")), os.environ.get("PYTHONPATH", "")]
    try:
        return _become(command, os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))})
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        hint = ". To run a script, put `python` before it" * command[0].endswith(".py")
        cause = "no such command" if missing else error.strerror
        print(f"error: cannot run {command[0]!r}: {cause}{hint}", file=sys.stderr)
        return NOT_FOUND if missing else NOT_EXECUTABLE


if __name__ == "__main__":
    sys.exit(main())
