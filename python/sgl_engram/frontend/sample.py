"""One reply, as the front puts it together from the scheduler's outputs."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import msgspec

from sgl_engram.chat.conversation import ReplyPart
from sgl_engram.frontend.input_processor import PreparedPrompt
from sgl_engram.frontend.long_text import LongText
from sgl_engram.frontend.request_log import log_failure, log_finish, request_id
from sgl_engram.frontend.routing_rows import RoutingRows
from sgl_engram.frontend.stops import StopScanner
from sgl_engram.frontend.tokenizer import Detokenizer, Tokenizer
from sgl_engram.protocol.messages import Output, TokenLogprobs

_ARRAY_32, _BLOCK_BYTES = b"\xdd", 2**17
_encode_into = msgspec.msgpack.Encoder().encode_into
_decode_block = msgspec.msgpack.Decoder(list[TokenLogprobs]).decode


@dataclass(frozen=True)
class Ending:
    reason: Literal["stop", "length", "abort", "error"]
    matched: int | str | None = None  # the stop token or the text of the stop
    message: str = ""
    status: int | None = None  # an error's HTTP status


class PackedLogprobs(msgspec.Struct, gc=False):
    """Scores that wait to be read. As objects they would take six times the memory, and slow the garbage collector."""

    blocks: tuple[bytes, ...] = ()  # each a MessagePack array
    items: bytearray = bytearray()  # of the next block
    num_items: int = 0
    count: int = 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[TokenLogprobs]:
        return itertools.chain.from_iterable(map(_decode_block, (*self.blocks, self._next_block())))

    def extend(self, positions: list[TokenLogprobs]) -> None:
        for position in positions:
            _encode_into(position, self.items, -1)
            self.num_items += 1
            if len(self.items) >= _BLOCK_BYTES:
                self.blocks, self.items, self.num_items = (*self.blocks, self._next_block()), bytearray(), 0
        self.count += len(positions)

    def _next_block(self) -> bytes:
        return _ARRAY_32 + self.num_items.to_bytes(4) + self.items


class Delta(msgspec.Struct, gc=False):
    """What a sample gained between two reads. The first delta has all the prompt's logprobs."""

    pieces: list[ReplyPart] = []  # only a chat has any but text
    token_ids: list[int] = []
    logprobs: PackedLogprobs = msgspec.field(default_factory=PackedLogprobs)
    prompt_logprobs: PackedLogprobs = msgspec.field(default_factory=PackedLogprobs)

    @property
    def text(self) -> str:
        return "".join([piece for piece in self.pieces if isinstance(piece, str)])


class Sample:
    """Takes tokens one at a time, so that where it ends does not depend on how many arrive together."""

    def __init__(self, prepared: PreparedPrompt, rid: str, index: int, tokenizer: Tokenizer | None) -> None:
        self.prepared = prepared
        self.rid, self.http_id = rid, request_id.get()
        self.index = index  # among all the samples of the request
        self.completion_tokens = self.reasoning_tokens = self.cached_tokens = self.retractions = 0
        self.verifies = self.verified_tokens = self.verified_drafts = 0
        self.weight_version = ""  # of the weights that gave its latest tokens
        self.text_end = 0  # how many tokens it took to give the text so far
        self.ending: Ending | None = None
        self.latency = 0.0  # set at the end
        self.queue_seconds = 0.0
        self.began = self.token_time = time.monotonic()  # the second is when the latest tokens came
        self._unread = Delta()
        self._routing = None if prepared.routing_start is None else RoutingRows()
        self.mask_ids: list[bytes] = []  # of each token's `SamplingMask`
        self._mask_room = prepared.max_mask_ids
        self._options = prepared.prompt.sampling_params
        self._detokenizer = Detokenizer(tokenizer, self._options.skip_special_tokens) if tokenizer else None
        self._scanner = StopScanner(prepared.stops, self._options.no_stop_trim) if prepared.stops else None
        self._parser = prepared.new_parser() if prepared.new_parser else None
        self._is_reasoning = prepared.reasoning_end is not None

    @property
    def dropped_calls(self) -> int:
        return self._parser.dropped_calls if self._parser else 0

    def absorb(self, output: Output) -> None:
        self.cached_tokens = max(self.cached_tokens, output.cached_tokens)
        self.retractions = max(self.retractions, output.retractions)
        self.verifies = max(self.verifies, output.verifies)
        self.verified_tokens = max(self.verified_tokens, output.verified_tokens)
        self.verified_drafts = max(self.verified_drafts, output.verified_drafts)
        self.queue_seconds = output.queue_seconds or self.queue_seconds
        if self._routing:
            self._routing.extend(output.routing)
        self._unread.prompt_logprobs.extend(output.prompt_logprobs)
        for offset, token in enumerate(output.token_ids):
            if output.logprobs and (mask := output.logprobs[offset].sampling_mask):
                self._mask_room -= len(mask.token_ids) // 4
                if self._mask_room < 0:
                    limit = f"its share of {self.prepared.max_mask_ids} ids"
                    self.end(Ending("error", message=f"A sample's masks exceed {limit}. Set `top_k`.", status=400))
                    return
                self.mask_ids.append(mask.token_ids)
            self._unread.logprobs.extend(output.logprobs[offset : offset + 1])
            if ending := self._append(token):
                self.end(ending)
                return
        if finish := output.finish:
            status = finish.status if finish.reason == "error" else None
            self.end(Ending(finish.reason, message=finish.message, status=status))

    def end(self, ending: Ending) -> None:
        rest = ""
        if self._detokenizer and not isinstance(ending.matched, str):
            rest = self._detokenizer.flush()
        if self._parser and not isinstance(ending.matched, str) and not ending.status:
            ending, rest = self._release_parts(self._parser.finish(rest, ending.reason == "stop")) or ending, ""
        self._say(self._scanner.flush() + rest if self._scanner else rest)
        self.ending, self.latency = ending, time.monotonic() - self.began

    def log_ending(self) -> None:
        if self.ending and self.ending.status:
            log_failure(self.http_id, self.rid, self.ending.status, self.ending.message)
        else:
            reason = self.ending.reason if self.ending else "dropped"
            log_finish(self.http_id, self.rid, reason, len(self.prepared.input_ids), self.completion_tokens)

    def read(self) -> Delta:
        delta, self._unread = self._unread, Delta()
        return delta

    def routed_experts(self) -> LongText | None:
        """Base64 of int32 [rows, layers, experts per token], if asked for. The last token has no row."""
        if self._routing is None or self.prepared.routing_start is None:
            return None
        rows = max(len(self.prepared.input_ids) + self.completion_tokens - 1 - self.prepared.routing_start, 0)
        return self._routing.base64(rows * self.prepared.routing_row_bytes)

    def _append(self, token: int) -> Ending | None:
        self.completion_tokens += 1
        self._unread.token_ids.append(token)
        if self._is_reasoning:
            self.reasoning_tokens += 1
            self._is_reasoning = token != self.prepared.reasoning_end
        is_stop = token in self.prepared.sampling.stop_token_ids
        if self._detokenizer and (not is_stop or self._options.no_stop_trim):
            piece = self._detokenizer.step(token)
            if ending := self._release_parts(self._parser.feed(token, piece)) if self._parser else self._release(piece):
                return ending
        return Ending("stop", token) if is_stop else None

    def _release_parts(self, parts: list[ReplyPart]) -> Ending | None:
        """Stops are looked for in the text alone: one in the reasoning or in a call would ruin the reply."""
        for part in parts:
            if not isinstance(part, str):
                self._say(self._scanner.flush() if self._scanner else "")
                self._unread.pieces.append(part)
            elif ending := self._release(part):
                return ending
        return None

    def _release(self, piece: str) -> Ending | None:
        if self._scanner is None or self.completion_tokens < self._options.min_new_tokens:
            self._say(piece)
            return None
        try:
            self._say(self._scanner.feed(piece))
        except TimeoutError:
            return Ending("error", message="`stop_regex` takes too long to match.", status=400)
        return None if self._scanner.matched is None else Ending("stop", self._scanner.matched)

    def _say(self, text: str) -> None:
        if text:
            self._unread.pieces.append(text)
            self.text_end = self.completion_tokens
