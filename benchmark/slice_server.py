"""Flash-slice behind the real HTTP server."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmark.slice_config import SERVED, write_config
from testkit.server import launch_server

FLAGS = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in SERVED.items()]


@contextlib.contextmanager
def slice_server(*flags: str) -> Iterator[str]:
    """Yields its URL."""
    with (
        tempfile.TemporaryDirectory() as folder,
        launch_server(*FLAGS, "--incremental-streaming-output", *flags, model=write_config(Path(folder))) as server,
    ):
        print(server.log())
        yield server.url
