"""The HTTP server's life: listen, load, serve, drain, exit."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.text_files import typed_path
from sgl_engram.entrypoints.http.app import build_app
from sgl_engram.entrypoints.http.connection import Connection
from sgl_engram.entrypoints.supervisor import SHUTTING_DOWN, running
from sgl_engram.frontend.errors import ServerError
from sgl_engram.frontend.tokenizer_manager import TokenizerManager
from sgl_engram.protocol.listening import allow_many_connections, listen

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # scripts wait for these lines, whatever the log level

BACKLOG = 4096
KEEP_ALIVE_SECONDS = 75  # longer than clients keep idle connections, so that they are the ones to close them
DRAIN_SECONDS = 30
LAST_WRITES_SECONDS = 3
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class Listener(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are left to `Service`, since health checks must be answered during a drain."""
        yield


class Service:
    """Whether requests are taken, and when to stop."""

    def __init__(self) -> None:
        self._manager: TokenizerManager | None = None
        self._drain: asyncio.Task[None] | None = None
        self._phase = "Starting"

    def note_phase(self, phase: str) -> None:
        self._phase = phase

    def manager(self) -> TokenizerManager:
        if self._manager is None:
            raise ServerError(f"The server is still loading the model. Its phase: {self._phase}.")
        if self._manager.closed.done():
            raise ServerError(SHUTTING_DOWN)
        return self._manager

    async def run(self, manager: TokenizerManager) -> None:
        """Returns after a signal, and raises if the scheduler fails."""
        self._manager = manager
        _keep_pauses_short()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, manager, number)
        logger.info("The server is fired up and ready to roll!")
        if (reason := await manager.closed) != SHUTTING_DOWN:
            raise ServerError(reason)

    def _on_signal(self, manager: TokenizerManager, number: int) -> None:
        if manager.draining or number == signal.SIGINT:
            manager.close(SHUTTING_DOWN)
        else:
            logger.info("Stopping. Open requests have %d s to finish, or until the next signal.", DRAIN_SECONDS)
            self._drain = asyncio.create_task(_close_when_idle(manager))
        manager.draining = True


async def serve(args: ServerArgs) -> None:
    service = Service()
    config = uvicorn.Config(
        build_app(args, service.manager),
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=LAST_WRITES_SECONDS,
        ssl_certfile=args.ssl_certfile and typed_path(args.ssl_certfile),
        ssl_keyfile=args.ssl_keyfile and typed_path(args.ssl_keyfile),
    )
    try:
        config.load()
    except OSError as error:
        files = " and ".join(filter(None, (args.ssl_certfile, args.ssl_keyfile)))
        raise StartupError(
            f"--ssl-certfile and --ssl-keyfile: cannot load {files} as unencrypted PEM: {error}"
        ) from None
    listener = Listener(config)
    listening = asyncio.create_task(listener.serve([_listen(args)]))
    try:
        async with running(args, service.note_phase) as manager:
            await service.run(manager)
    finally:
        listener.should_exit = True
        await listening


def _keep_pauses_short() -> None:
    """Each of these would otherwise stall every stream."""
    gc.freeze()  # a full collection need not walk what start-up made
    sys.setswitchinterval(0.001)  # the loop waits so long for the GIL after each system call, if a thread is busy
    # Left to itself, glibc puts a long reply's blocks on its heap, and gives the gigabyte back in one call.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 2 << 20)
    libc.mallopt(M_TRIM_THRESHOLD, 64 << 20)


def _listen(args: ServerArgs) -> socket.socket:
    allow_many_connections()
    listening = listen(args.host, args.port, BACKLOG)
    host, port = listening.getsockname()[:2]
    scheme = "https" if args.ssl_certfile else "http"
    logger.info("Listening on %s://%s:%d", scheme, f"[{host}]" if listening.family == socket.AF_INET6 else host, port)
    return listening


async def _close_when_idle(manager: TokenizerManager) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            while not manager.idle:
                await asyncio.sleep(0.05)
    manager.close(SHUTTING_DOWN)
