"""/tokenize, /detokenize and /tokenizer_info."""

from typing import Annotated

from msgspec import Meta, Struct

from sgl_engram.chat.jinja.files import find_template, special_tokens
from sgl_engram.configs.errors import StartupError
from sgl_engram.entrypoints.dialects.chat_completions_request import read_chat_completion
from sgl_engram.entrypoints.http.exchange import Exchange
from sgl_engram.frontend.errors import RequestError, ServerError
from sgl_engram.frontend.long_text import LongText
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.requests import MAX_PROMPTS, checked
from sgl_engram.frontend.thread_pools import in_thread
from sgl_engram.frontend.tokenizer import MAX_TOKENS
from sgl_engram.frontend.tokenizer_manager import TokenizerManager


class TokenizeRequest(Struct):
    prompt: str | Annotated[list[str], Meta(max_length=MAX_PROMPTS)]
    add_special_tokens: bool = True


class DetokenizeRequest(Struct):
    tokens: Annotated[list[int | list[int]], Meta(max_length=MAX_TOKENS)]
    skip_special_tokens: bool = True


async def tokenize(manager: TokenizerManager, exchange: Exchange) -> None:
    work = _tokenize_texts if exchange.fields.get("messages") is None else _tokenize_chat
    await exchange.reply(await work(manager, exchange.fields) | {"max_model_len": manager.config.context_len})


async def detokenize(manager: TokenizerManager, exchange: Exchange) -> None:
    text = await in_thread(_decode, manager, exchange.fields)
    await exchange.reply({"text": text, "prompt": text})  # SGLang's name, and vLLM's, which lm-eval reads


async def tokenizer_info(manager: TokenizerManager, exchange: Exchange) -> None:
    await exchange.reply(await in_thread(_describe, manager))


def _describe(manager: TokenizerManager) -> Json:
    tokenizer, config = manager.inputs.tokenizer_for("/tokenizer_info"), manager.config
    assert config.tokenizer_file
    folder = config.tokenizer_file.parent
    try:
        tokens, template = special_tokens(folder), find_template(manager.args.chat_template, folder)
    except StartupError as error:
        raise ServerError(str(error), 500) from None
    eos = next(map(tokenizer.token_name, config.eos_token_ids), None)
    defaults = {"bos_token": None, "eos_token": eos, "pad_token": None}
    return defaults | tokens | {"chat_template": template, "model_max_length": config.context_len}


async def _tokenize_texts(manager: TokenizerManager, fields: Json) -> Json:
    request = checked(fields, TokenizeRequest)
    single = isinstance(request.prompt, str)
    texts = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    tokenizer, characters = manager.inputs.tokenizer_for("Tokenizing"), sum(map(len, texts))
    tokens = await manager.threads.tokenize(lambda: tokenizer.encode_all(texts, request.add_special_tokens), characters)
    counts = [len(ids) for ids in tokens]
    return {"tokens": tokens[0], "count": counts[0]} if single else {"tokens": tokens, "count": counts}


async def _tokenize_chat(manager: TokenizerManager, fields: Json) -> Json:
    if fields.get("prompt") is not None:
        raise RequestError("Give either `prompt` or `messages`, not both.")
    chat, _ = await in_thread(read_chat_completion, fields, manager.args)
    tokens = await manager.tokenize_chat(lambda: list(manager.chat_processor.render(chat).input_ids), chat)
    return {"tokens": tokens, "count": len(tokens)}


def _decode(manager: TokenizerManager, fields: Json) -> str | LongText | list[str | LongText]:
    request = checked(fields, DetokenizeRequest)
    tokenizer = manager.inputs.tokenizer_for("Detokenizing")
    batch = [row for row in request.tokens if isinstance(row, list)]
    if batch and len(batch) < len(request.tokens):
        raise RequestError("`tokens` must be a list of ids or a list of such lists, not a mixture.")
    if sum(map(len, batch)) > MAX_TOKENS:
        raise RequestError(f"`tokens` may have {MAX_TOKENS} ids in all.")
    texts = []
    for row in batch or [[token for token in request.tokens if isinstance(token, int)]]:
        manager.inputs.check_ids("`tokens`", row)
        texts.append(LongText.if_long(tokenizer.decode(row, request.skip_special_tokens)))
    return texts if batch else texts[0]
