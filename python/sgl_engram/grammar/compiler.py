"""Checking the grammars that requests bring, and making matchers of them."""

import functools
import json
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from sgl_engram.configs.tokenizer_spec import is_sentencepiece, read_tokenizer, splitting
from sgl_engram.grammar import limits
from sgl_engram.grammar.errors import GrammarError

Kind = Literal["json_schema", "regex", "ebnf", "lark"]

CACHED_GRAMMARS = 32  # a batch, or an agent's next turn, brings the same grammar again
COMPILER_THREADS = 256  # started on demand, so that a cheap grammar never queues behind costly ones
_DRY_RUN_TOKENS = 3
# Left unbounded, whitespace lets a model pad a JSON value until its tokens run out.
_JSON_DEFAULTS: Any = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


class GrammarCompiler:
    """Its methods block, and may be called from any thread."""

    def __init__(self, tokenizer_file: Path, vocab_size: int | None, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer_file, self._vocab_size, self._eos = tokenizer_file, vocab_size, list(eos_token_ids)

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer:
        spec = read_tokenizer(self._tokenizer_file)
        if is_sentencepiece(spec):  # a reply continues its prompt, so it is given no leading space
            spec |= splitting("never")
        return LLTokenizer(_with_opaque_control_tokens(spec), self._vocab_size, self._eos or None)

    def check(self, kind: Kind, source: str) -> str:
        """The grammar as `matcher` takes it, once it is known to compile and to allow its first tokens."""
        try:
            limits.check_characters(len(source))
            grammar = _translate(kind, source)
            matcher = self.matcher(grammar)
            _dry_run(matcher)
            if matcher.is_error():
                raise ValueError(matcher_error(matcher) or "no text matches it")
        except Exception as error:  # the EBNF translator raises nothing more specific
            raise GrammarError(f"The {kind} cannot be used: {error}") from None
        return grammar

    def matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(self.tokenizer, grammar, log_level=0)


def matcher_error(matcher: LLMatcher) -> str:
    """Why a matcher is in error. Empty if that is because no text can follow."""
    cause = re.split("<state>|<backtrace>", matcher.get_error())[0].strip()[:1000]  # a dump follows
    return "" if cause == "NoExtensionBias" else cause


def _dry_run(matcher: LLMatcher) -> None:
    """An object with hundreds of optional members outruns llguidance's limits only after its opening brace."""
    for _ in range(_DRY_RUN_TOKENS):
        allowed = matcher.compute_logit_bias()  # a byte for each token
        if matcher.is_stopped():
            return
        matcher.consume_token(len(allowed) - len(allowed.lstrip(b"\0")))


def _with_opaque_control_tokens(spec: dict[str, Any]) -> str:
    """Makes every control token special and renames it, so that a grammar can reach it only by its id.

    Otherwise free text could hold one, and a literal that spells one would force the token and then reject it.
    """
    secret, vocabulary = uuid.uuid4().hex, spec["model"]["vocab"]
    for token in spec["added_tokens"]:
        spelling, name = token["content"], f"<{secret}-{token['id']}>"
        if isinstance(vocabulary, list):  # a Unigram model's pieces and their scores
            is_piece = token["id"] < len(vocabulary)
            if is_piece and token["special"]:
                vocabulary[token["id"]][0] = name
        elif (is_piece := spelling in vocabulary) and token["special"]:
            vocabulary[name] = vocabulary.pop(spelling)
        if token["special"] or not is_piece:
            token.update(content=name, special=True)
    return json.dumps(spec)


def _translate(kind: Kind, text: str) -> str:
    match kind:
        case "json_schema":
            limits.check_schemas([json.loads(text)])
            return LLMatcher.grammar_from_json_schema(text, _JSON_DEFAULTS)
        case "regex":
            return LLMatcher.grammar_from_regex(text)
        case "ebnf":
            limits.check_gbnf(text)
            return _translate("lark", any_to_lark(text))
        case "lark":
            limits.check_lark(text)
            return LLMatcher.grammar_from_lark(text)
