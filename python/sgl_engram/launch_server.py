"""`python -m sgl_engram.launch_server --model-path DIR [flags]`."""

import signal
import sys
from collections.abc import Sequence

import uvloop

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.flags import from_command_line
from sgl_engram.entrypoints.http.server import serve
from sgl_engram.entrypoints.logs import configure_logging
from sgl_engram.entrypoints.supervisor import follow
from sgl_engram.frontend.errors import ServerError


def main(argv: Sequence[str]) -> None:
    # Until the server is ready there is nothing to save, and Ctrl-C should not wait for a download.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        args = from_command_line(argv)
        configure_logging(args)
        uvloop.run(follow(args) if args.node_rank else serve(args))
    except (StartupError, ServerError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
