"""The routes of Chat Completions and Messages. A long conversation is slow to read, so a thread reads it."""

from sgl_engram.entrypoints.dialects.anthropic_reply import MessagesWriter
from sgl_engram.entrypoints.dialects.anthropic_request import read_messages
from sgl_engram.entrypoints.dialects.chat_completions_reply import ChatCompletionWriter
from sgl_engram.entrypoints.dialects.chat_completions_request import read_chat_completion
from sgl_engram.entrypoints.dialects.writer import ReplyWriter, event_batches, full_reply
from sgl_engram.entrypoints.http.exchange import Exchange
from sgl_engram.entrypoints.http.lazy_json import LazyList
from sgl_engram.frontend.generation import Generation
from sgl_engram.frontend.thread_pools import in_thread
from sgl_engram.frontend.tokenizer_manager import TokenizerManager


async def chat_completions(manager: TokenizerManager, exchange: Exchange) -> None:
    chat, request = await in_thread(read_chat_completion, exchange.fields, manager.args)
    with await manager.submit_chat(chat, exchange.bootstrap) as generation:
        writer = ChatCompletionWriter(manager, request, generation, LazyList)
        await _answer(exchange, generation, writer, request.stream, named=False)


async def messages(manager: TokenizerManager, exchange: Exchange) -> None:
    chat, request = await in_thread(read_messages, exchange.fields, manager.args, manager.inputs.chat_version)
    with await manager.submit_chat(chat, exchange.bootstrap) as generation:
        await _answer(exchange, generation, MessagesWriter(manager, generation.samples[0]), request.stream, named=True)


async def count_tokens(manager: TokenizerManager, exchange: Exchange) -> None:
    chat, _ = await in_thread(read_messages, exchange.fields, manager.args, manager.inputs.chat_version)
    await exchange.reply({"input_tokens": await manager.count_tokens(chat)})


async def _answer(exchange: Exchange, generation: Generation, writer: ReplyWriter, streamed: bool, named: bool) -> None:
    if streamed:
        await exchange.stream(event_batches(generation, writer), writer.keep_alive, named)
    else:
        await exchange.reply(await full_reply(generation, writer))
