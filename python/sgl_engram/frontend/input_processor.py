"""Validating and tokenizing prompts, and building the messages that the scheduler gets."""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from sgl_engram.chat.conversation import ChatError
from sgl_engram.chat.deepseek.versions import V41
from sgl_engram.chat.registry import deepseek_version, load_template
from sgl_engram.chat.template import ChatTemplate, ReplyParser
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.errors import ContextOverflowError, RequestError
from sgl_engram.frontend.grammars import Grammars, check_grammar_characters
from sgl_engram.frontend.images import PromptImages, check_pixels
from sgl_engram.frontend.requests import MAX_BIASES, MAX_STOP_REGEXES, Prompt, SamplingOptions, in_prompt
from sgl_engram.frontend.stops import Stop, StopRegex, StopString
from sgl_engram.frontend.tokenizer import Tokenizer
from sgl_engram.grammar.compiler import GrammarCompiler
from sgl_engram.protocol.messages import BootstrapRoom, Generate, Guidance, Image, LogprobParams, SamplingParams
from sgl_engram.protocol.token_ids import TokenIds

logger = logging.getLogger(__name__)

# Of one request, over all its samples.
MAX_PROMPT_TOKENS = 2**24
MAX_LOGPROB_ENTRIES = 2**23  # besides those of the tokens themselves
MAX_MASK_IDS = 2**24  # how many there will be is not known in advance, so each sample gets an equal share

SAMPLING_EPS = 1e-6  # a temperature below this is greedy, and a top_p keeps one token; float32 would lose either
NEUTRAL_SAMPLING = {"temperature": 1.0, "top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class PreparedPrompt:
    """What the samples of one prompt share."""

    prompt: Prompt
    input_ids: TokenIds
    sampling: SamplingParams
    logprobs: LogprobParams | None
    routing_start: int | None
    routing_row_bytes: int
    cache_salt: str
    stops: Sequence[Stop]
    images: list[Image]
    guidance: Guidance | None
    reasoning_end: int | None  # if the reply begins as reasoning: the token that ends it
    dp_rank: int | None
    max_mask_ids: int = MAX_MASK_IDS
    new_parser: Callable[[], ReplyParser] | None = None  # a chat has one

    def message(self, message_id: int, sample_index: int, batch_index: int, room: BootstrapRoom | None) -> Generate:
        sampling = msgspec.structs.replace(self.sampling, sample_index=sample_index)
        return Generate(
            message_id,
            self.input_ids,
            sampling,
            self.logprobs,
            self.routing_start,
            self.cache_salt,
            self.prompt.priority,
            self.images,
            self.guidance,
            self.dp_rank,
            room,
            batch_index=batch_index,
        )

    def without_results(self) -> "PreparedPrompt":
        """For a prefill server's reply. A router puts its prompt logprobs in front of decode's, so it has none."""
        return replace(self, prompt=msgspec.structs.replace(self.prompt, logprob_start_len=-1), routing_start=None)

    @property
    def logprob_entries(self) -> int:
        if self.logprobs is None:
            return 0
        scored = 0 if self.logprobs.prompt_start is None else len(self.input_ids) - self.logprobs.prompt_start
        return (scored + self.sampling.max_new_tokens) * (self.logprobs.top + len(self.logprobs.token_ids))


class InputProcessor:
    """Its methods may be slow, and may run on any thread."""

    def __init__(self, args: ServerArgs, config: ModelConfig, tokenizer: Tokenizer | None, pool_tokens: int) -> None:
        self._args = args
        self._config = config
        self._tokenizer = tokenizer
        self._pool_tokens = pool_tokens
        self._seeds = random.Random(args.random_seed)
        self.sampling_defaults = _with_defaults(config.sampling_defaults, NEUTRAL_SAMPLING)
        self.max_characters = config.context_len * tokenizer.longest_token if tokenizer else 0  # no more can fit
        self.chat_version = deepseek_version(args, config) or V41  # by whose rules Responses and Messages are read
        self.images = PromptImages(args, config)
        file = config.tokenizer_file
        self._grammars = Grammars(GrammarCompiler(file, config.vocab_size, config.eos_token_ids)) if file else None
        self._template: ChatTemplate | None = None
        self._no_template = ""  # why not
        try:
            self._template = load_template(args, config, tokenizer) if tokenizer else None
        except ChatError as error:
            self._no_template = str(error)
            logger.warning("The chat routes will refuse requests. %s", error)

    def compile_grammars(self, prompts: Sequence[Prompt]) -> list[str | None]:
        grammars: list[str | None] = []
        characters = 0
        for index, options in enumerate(prompt.sampling_params for prompt in prompts):
            try:
                grammars.append(self.grammars_for("A grammar").for_options(options) if options.is_constrained else None)
            except RequestError as error:
                raise in_prompt(error, index, len(prompts)) from None
            check_grammar_characters(characters := characters + options.n * len(grammars[-1] or ""))
        return grammars

    def prepare(
        self, prompts: Sequence[Prompt], grammars: Sequence[str | None], default_new_tokens: int
    ) -> list[PreparedPrompt]:
        batch: list[PreparedPrompt] = []
        regexes: dict[str, StopRegex] = {}
        tokens = entries = pixels = biases = 0
        began = time.monotonic()
        for index, prompt in enumerate(prompts):
            try:
                batch.append(self._prepare(prompt, grammars[index], default_new_tokens, regexes, began))
            except RequestError as error:
                raise in_prompt(error, index, len(prompts)) from None
            tokens += prompt.sampling_params.n * len(batch[-1].input_ids)
            entries += prompt.sampling_params.n * batch[-1].logprob_entries
            pixels += prompt.sampling_params.n * sum(len(image.pixels) for image in batch[-1].images)
            biases += prompt.sampling_params.n * len(prompt.sampling_params.logit_bias)
            check_pixels(pixels)
            if biases > MAX_BIASES:
                raise RequestError(f"The samples of one request may have {MAX_BIASES} `logit_bias` entries in all.")
            if tokens > MAX_PROMPT_TOKENS:
                raise RequestError(f"The samples of one request may have {MAX_PROMPT_TOKENS} prompt tokens in all.")
            if entries > MAX_LOGPROB_ENTRIES:
                raise RequestError(
                    f"One request may ask for {MAX_LOGPROB_ENTRIES} top and named logprobs in all. "
                    "Ask for fewer, or limit the length of the reply."
                )
        masked = sum(prompt.sampling_params.n for prompt in prompts if prompt.wants_sampling_mask)
        return [replace(prepared, max_mask_ids=MAX_MASK_IDS // masked) for prepared in batch] if masked else batch

    def warm_up(self) -> None:
        """Loads the grammar compiler's tokenizer now: after a weight update, the checkpoint may be gone."""
        if self._grammars:
            with contextlib.suppress(RequestError):  # requests with a grammar will be told why
                self._grammars.for_options(SamplingOptions(regex="a"))

    def tokenizer_for(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"{purpose} needs a tokenizer, and this server runs without one. Use token ids.")
        return self._tokenizer

    def template_for(self, purpose: str) -> ChatTemplate:
        self.tokenizer_for(purpose)
        if self._template is None:
            raise RequestError(self._no_template)
        return self._template

    def grammars_for(self, purpose: str) -> Grammars:
        self.tokenizer_for(purpose)
        assert self._grammars
        return self._grammars

    def check_ids(self, name: str, tokens: Sequence[int] | TokenIds) -> TokenIds:
        size = self._config.vocab_size
        with contextlib.suppress(OverflowError):
            ids = TokenIds.of(tokens)
            if not ids or np.frombuffer(ids.data, np.uint32).max() < size:
                return ids
        invalid = next(token for token in tokens if not 0 <= token < size)
        raise RequestError(f"{name} has the token id {invalid}, but ids run from 0 to {size - 1}.")

    def _prepare(
        self, prompt: Prompt, grammar: str | None, default_new_tokens: int, regexes: dict[str, StopRegex], began: float
    ) -> PreparedPrompt:
        given = prompt.input_ids if prompt.text is None else self._encode(prompt.text)
        if not given:
            raise RequestError("The prompt is empty.")
        ids = self.check_ids("The prompt", given)
        if self._args.allow_auto_truncate and not prompt.image_data and len(ids) > (room := self._max_prompt(prompt)):
            logger.warning("The prompt of rid %r is cut from %d tokens to %d.", prompt.rid, len(ids), room)
            ids, prompt = TokenIds.of(ids[:room]), msgspec.structs.replace(prompt, text=None)
        options, template = prompt.sampling_params, self._template
        reasoning_end = template.reasoning_end if template and ids[-1] == template.reasoning_start else None
        ids, images = self.images.place(ids, prompt.image_data, prompt.cache_scope, began)
        return PreparedPrompt(
            prompt=msgspec.structs.replace(prompt, input_ids=[]),
            input_ids=ids,
            sampling=self._sampling(options, self._new_tokens(options, len(ids), default_new_tokens)),
            logprobs=self._logprobs(prompt, len(ids)) if prompt.return_logprob or prompt.wants_sampling_mask else None,
            routing_start=self._routing_start(prompt, len(ids)) if prompt.return_routed_experts else None,
            routing_row_bytes=4 * self._config.num_layers * self._config.experts_per_token,
            cache_salt=prompt.cache_scope,
            stops=self._stops(options, regexes),
            images=images,
            guidance=None if grammar is None else Guidance(grammar, reasoning_end),
            reasoning_end=reasoning_end,
            dp_rank=self._dp_rank(prompt),
        )

    def _max_prompt(self, prompt: Prompt) -> int:
        """Leaves room for the shortest reply that the request allows."""
        options = prompt.sampling_params
        reply = max(options.min_new_tokens, options.max_new_tokens != 0)
        return max(min(self._config.context_len, self._pool_tokens) - reply, 1)

    def _dp_rank(self, prompt: Prompt) -> int | None:
        rank = prompt.data_parallel_rank if prompt.routed_dp_rank is None else prompt.routed_dp_rank
        if rank is not None and rank >= (size := self._args.attn_dp_size):
            raise RequestError(f"`routed_dp_rank` is {rank}, but this server's ranks run from 0 to {size - 1}.")
        return rank

    def _encode(self, text: str) -> list[int]:
        tokenizer, limit = self.tokenizer_for("A text prompt"), self._config.context_len
        if self._args.allow_auto_truncate:
            text = text[: self.max_characters]
        if len(text) > self.max_characters:
            raise ContextOverflowError(f"The prompt's {len(text)} characters cannot fit.", limit + 1, limit)
        return tokenizer.encode(text)

    def _new_tokens(self, options: SamplingOptions, length: int, default: int) -> int:
        limit, limited_by = min((self._config.context_len, "the context"), (self._pool_tokens, "the KV pool"))
        wanted = options.max_new_tokens
        if wanted is None:
            wanted = max(min(default, limit - length), options.min_new_tokens, 1)
        elif self._args.allow_auto_truncate and length < limit:
            wanted = min(wanted, limit - length)
        if length + wanted > limit:
            total = f"The prompt's {length} tokens and {wanted} new tokens make {length + wanted}"
            raise ContextOverflowError(f"{total}, but {limited_by} holds only {limit}.", length + wanted, limit)
        if options.min_new_tokens > wanted:
            raise RequestError(f"The reply cannot have at least {options.min_new_tokens} tokens and at most {wanted}.")
        return wanted

    def _sampling(self, options: SamplingOptions, new_tokens: int) -> SamplingParams:
        self.check_ids("`logit_bias`", list(options.logit_bias))
        self.check_ids("`stop_token_ids`", options.stop_token_ids)
        eos = () if options.ignore_eos else self._config.eos_token_ids
        chosen = _with_defaults(options, self.sampling_defaults)
        return SamplingParams(
            max_new_tokens=new_tokens,
            seed=self._seeds.getrandbits(63) if options.sampling_seed is None else options.sampling_seed % 2**63,
            temperature=chosen["temperature"] if chosen["temperature"] >= SAMPLING_EPS else 0.0,
            top_k=int(chosen["top_k"]) if 0 < chosen["top_k"] < self._config.vocab_size else 0,
            top_p=max(chosen["top_p"], SAMPLING_EPS),
            min_p=chosen["min_p"],
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            repetition_penalty=chosen["repetition_penalty"],
            logit_bias=options.logit_bias,
            stop_token_ids=tuple(sorted({*options.stop_token_ids, *eos})),
            min_new_tokens=options.min_new_tokens,
        )

    def _logprobs(self, prompt: Prompt, length: int) -> LogprobParams:
        start, top = prompt.logprob_start_len, prompt.top_logprobs_num
        if start > length:
            raise RequestError(f"`logprob_start_len` is {start}, but the prompt has {length} tokens.")
        if top > self._config.vocab_size:
            raise RequestError(f"There are no {top} top logprobs in a vocabulary of {self._config.vocab_size}.")
        if prompt.return_text_in_logprobs:
            self.tokenizer_for("Text in logprobs")
        self.check_ids("`token_ids_logprob`", prompt.token_ids_logprob)
        return LogprobParams(
            start if 0 <= start < length - 1 else None,
            top,
            tuple(prompt.token_ids_logprob),
            with_temperature=not self._args.return_original_logprob,
            sampling_mask=prompt.wants_sampling_mask,
        )

    def _routing_start(self, prompt: Prompt, length: int) -> int:
        if not self._args.enable_return_routed_experts:
            raise RequestError("`return_routed_experts` needs a server started with --enable-return-routed-experts.")
        if (start := prompt.routed_experts_start_len) > length:
            raise RequestError(f"`routed_experts_start_len` is {start}, but the prompt has {length} tokens.")
        return start

    def _stops(self, options: SamplingOptions, regexes: dict[str, StopRegex]) -> list[Stop]:
        """`regexes` holds those that the request has used so far."""
        strings, patterns = _stop_list(options.stop), _stop_list(options.stop_regex)
        if strings or patterns:
            self.tokenizer_for("A stop string or regex")
        if len({*regexes, *patterns}) > MAX_STOP_REGEXES:
            raise RequestError(f"One request may use {MAX_STOP_REGEXES} different `stop_regex` patterns.")
        regexes |= {pattern: StopRegex(pattern) for pattern in patterns if pattern not in regexes}
        return [*map(StopString, strings), *(regexes[pattern] for pattern in patterns)]


def _stop_list(stops: str | list[str]) -> list[str]:
    """An empty one is what a client sends for a field that its user left blank."""
    return list(filter(None, [stops] if isinstance(stops, str) else stops))


def _with_defaults(given: object, defaults: Mapping[str, float]) -> dict[str, float]:
    """The attributes of `given` that `defaults` names, with those standing in for None."""
    return {name: default if (value := getattr(given, name)) is None else value for name, default in defaults.items()}
