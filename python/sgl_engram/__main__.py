"""`python -m sgl_engram COMMAND [flags]`."""

import argparse
import sys
from collections.abc import Sequence

from sgl_engram import __version__, launch_server
from sgl_engram.entrypoints import terminal_chat
from sgl_engram.entrypoints.verify import command as verify


def _plan(argv: Sequence[str]) -> None:
    from sgl_engram.model_executor import plan_command  # it imports torch, which the front process must not

    plan_command.main(argv)


def _compile(argv: Sequence[str]) -> None:
    from sgl_engram.scheduler import compile_command

    compile_command.main(argv)


COMMANDS = {
    "serve": launch_server.main,
    "plan": _plan,
    "compile": _compile,
    "chat": terminal_chat.main,
    "verify": verify.main,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="sgl-engram", epilog="COMMAND --help lists a command's flags.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS)
    COMMANDS[parser.parse_args(sys.argv[1:2]).command](sys.argv[2:])


if __name__ == "__main__":
    main()
