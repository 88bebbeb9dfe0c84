"""Connecting the front to its schedulers, and closing it when one of them fails."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable

from sgl_engram.chat.conversation import ChatError
from sgl_engram.chat.registry import load_template
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import NANO_PATH, ServerArgs
from sgl_engram.entrypoints.dialects.chat_completions_request import read_chat_completion
from sgl_engram.entrypoints.rank_processes import SchedulerProcess, all_ready, check_machine, rank_processes
from sgl_engram.entrypoints.watchdog import watchdog
from sgl_engram.frontend.errors import RequestError, ServerError
from sgl_engram.frontend.status_log import log_status
from sgl_engram.frontend.tokenizer import Tokenizer
from sgl_engram.frontend.tokenizer_manager import TokenizerManager
from sgl_engram.protocol.messages import ControlReply, Failed, Outputs

logger = logging.getLogger(__name__)

SHUTTING_DOWN = "The server is shutting down."


@contextlib.asynccontextmanager
async def running(
    args: ServerArgs, on_phase: Callable[[str], None] = lambda _: None
) -> AsyncIterator[TokenizerManager]:
    """A manager with a loaded scheduler behind it. If the scheduler ends, the manager is closed with the reason."""
    if args.node_rank:
        raise StartupError("Only machine 0 takes requests. Start the others with launch_server.")
    if args.model_path == NANO_PATH:
        logger.warning("This is v41-nano, a tiny demonstration model. Name a real one with --model-path.")
    began = time.monotonic()
    await asyncio.to_thread(check_machine, args)
    config = await asyncio.to_thread(ModelConfig.load, args)
    with rank_processes(config.pin(args)) as processes, watchdog(processes, args.watchdog_timeout) as stuck:
        file = None if args.skip_tokenizer_init else config.tokenizer_file
        tokenizer = await asyncio.to_thread(Tokenizer, file) if file else None
        logger.info("Read the config%s in %.1f s", " and the tokenizer" if tokenizer else "", time.monotonic() - began)
        if tokenizer and (args.chat_template or args.default_chat_template_kwargs):
            _check_chat_flags(args, config, tokenizer)
        ready = await all_ready(processes, on_phase)
        manager = TokenizerManager(args, config, tokenizer, ready, processes[0].channel.send)
        await asyncio.to_thread(manager.inputs.warm_up)
        logger.info("Started in %.1f s", time.monotonic() - began)
        processes[0].on_heartbeat = manager.on_heartbeat
        capacity = ready.max_total_tokens * args.attn_dp_size
        background = [
            *(_relay(process, manager) for process in processes),
            _close_when(stuck, manager),
            log_status(manager.load, args.decode_log_interval, capacity),
        ]
        tasks = list(map(asyncio.create_task, background))
        try:
            yield manager
        finally:
            manager.close(SHUTTING_DOWN)
            for task in tasks:
                task.cancel()


def _check_chat_flags(args: ServerArgs, config: ModelConfig, tokenizer: Tokenizer) -> None:
    """A bad template or default stops the launch now, not after the weights have loaded or at every request."""
    try:
        chat, _ = read_chat_completion({"messages": [{"role": "user", "content": "Hello"}]}, args)
        load_template(args, config, tokenizer).check(chat.conversation)
    except (ChatError, RequestError) as error:
        raise StartupError(f"--default-chat-template-kwargs: {error}") from None


async def _close_when(stuck: asyncio.Task[str], manager: TokenizerManager) -> None:
    manager.close(await asyncio.shield(stuck))


async def _relay(scheduler: SchedulerProcess, manager: TokenizerManager) -> None:
    try:
        while not manager.closed.done():
            for message in await scheduler.receive():
                match message:
                    case Outputs():
                        manager.on_outputs(message.outputs)
                    case ControlReply():
                        manager.on_control_reply(message)
                    case Failed():
                        manager.close(message.message)
            await asyncio.sleep(0)  # readers get their turn even if more is waiting
    except Exception as error:  # without the relay every request would hang
        logger.exception("Cannot handle the scheduler's message")
        manager.close(f"The front process failed: {error!r}")


async def follow(args: ServerArgs) -> None:
    """Runs the ranks of a machine that serves no HTTP, until one of them ends."""
    await asyncio.to_thread(check_machine, args)
    config = await asyncio.to_thread(ModelConfig.load, args)
    with rank_processes(config.pin(args)) as processes, watchdog(processes, args.watchdog_timeout) as stuck:
        await all_ready(processes)
        logger.info("This machine's ranks are ready.")
        endings = [stuck, *(asyncio.create_task(_failure(process)) for process in processes)]
        ended, _ = await asyncio.wait(endings, return_when="FIRST_COMPLETED")
        raise ServerError(ended.pop().result())


async def _failure(process: SchedulerProcess) -> str:
    *_, last = await process.receive()
    return last.message if isinstance(last, Failed) else f"A scheduler said {last}."
