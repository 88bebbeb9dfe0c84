"""Following a sample's tokens to say which may come next."""

import copy
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from sgl_engram.grammar.compiler import CACHED_GRAMMARS, COMPILER_THREADS, GrammarCompiler, matcher_error
from sgl_engram.protocol.messages import Finish, Guidance

Masks = NDArray[np.int32]  # [rows, vocabulary / 32]: bit t % 32 of word t // 32 allows token t
_WRONG_TOKEN = "doesn't satisfy the grammar"  # in llguidance's words


class Guide:
    """Free while the sample reasons, up to its budget; after that, bound by its grammar if it has one."""

    def __init__(self, guidance: Guidance, stop_token_ids: Sequence[int], compiled: Future[LLMatcher] | None) -> None:
        self._reasoning_end, self._budget = guidance.reasoning_end, guidance.reasoning_budget
        self._stop_token_ids = stop_token_ids
        self.compiled = compiled  # the methods wait for it
        self._ahead: list[Guide] = []  # the copies that the latest step's drafts led to

    @functools.cached_property
    def _matcher(self) -> LLMatcher | None:
        return self.compiled.result().deep_copy() if self.compiled else None

    @property
    def active(self) -> bool:
        """Once false, the sample is free for good."""
        return self.compiled is not None or (self._reasoning_end is not None and self._budget is not None)

    @property
    def failure(self) -> Finish | None:
        """How to end a sample that had no token to draw, if its grammar is to blame."""
        for guide in (self, *self._ahead):
            if (matcher := guide._matcher) and matcher.is_error():
                if _WRONG_TOKEN in (cause := matcher_error(matcher)):
                    break  # only a draft can be, and then nothing after it counts
                reason = f"is too complex to enforce: {cause}" if cause else "has reached a point where no text fits."
                return Finish("error", f"In the middle of the reply, the grammar {reason}", 400)
        return None

    def accept(self, token: int) -> None:
        if self._reasoning_end is None:
            if self._matcher and not self._matcher.is_stopped():
                self._matcher.consume_token(token)
        elif token == self._reasoning_end:
            self._reasoning_end = None
        elif self._budget is not None:
            self._budget -= 1

    def along(self, tokens: Sequence[int]) -> Iterator["Guide"]:
        """This guide, then a copy of it after each of `tokens`."""
        guide, self._ahead = self, []
        yield guide
        for token in tokens:
            matcher, guide = guide._matcher, copy.copy(guide)
            guide._matcher, guide._ahead = matcher.deep_copy() if matcher else None, []
            self._ahead.append(guide)
            guide.accept(token)
            yield guide

    def restrict(self, mask: Masks) -> LLMatcher | None:
        """Clear bits of one row that allows everything, or return the matcher that has to fill it."""
        if self._reasoning_end is None:
            return self._matcher
        bits = mask.view(np.uint32)
        if self._budget == 0:
            bits[:] = 0
            bits[self._reasoning_end // 32] = 1 << self._reasoning_end % 32
        elif self._matcher:  # a reply that ended now would have escaped its grammar
            for token in self._stop_token_ids:
                bits[token // 32] &= ~np.uint32(1 << token % 32)
        return None


class Guides:
    """Makes guides. Each grammar compiles once, on a thread of its own."""

    def __init__(self, compiler: GrammarCompiler | None) -> None:
        self._compile = None
        if compiler:
            threads = ThreadPoolExecutor(COMPILER_THREADS, "grammar")
            self._compile = functools.lru_cache(CACHED_GRAMMARS)(lambda text: threads.submit(compiler.matcher, text))
            threads.submit(lambda: compiler.tokenizer)

    def __call__(self, guidance: Guidance, stop_token_ids: Sequence[int]) -> Guide:
        compiled = self._compile(guidance.grammar) if self._compile and guidance.grammar is not None else None
        return Guide(guidance, stop_token_ids, compiled)


@functools.cache
def _executor() -> LLExecutor:
    return LLExecutor(4)


def next_token_masks(guides: Sequence[Guide], vocab_size: int) -> Masks:
    """A matcher that has outrun llguidance's limits allows nothing, which fails its request."""
    masks = np.full((len(guides), -(-vocab_size // 32)), -1, np.int32)
    matchers = [(matcher, row) for row, guide in enumerate(guides) if (matcher := guide.restrict(masks[row]))]
    if matchers:
        fill_next_token_bitmask_par(_executor(), matchers, masks)
        masks[[row for matcher, row in matchers if matcher.is_error()]] = 0
    return masks
