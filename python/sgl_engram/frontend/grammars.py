"""Compiling a request's grammar, so that the scheduler gets only ones that work."""

import contextlib
import functools
import json

from sgl_engram.chat.conversation import CallRules, ChatError
from sgl_engram.chat.template import ChatTemplate
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.requests import SamplingOptions
from sgl_engram.grammar.compiler import CACHED_GRAMMARS, GrammarCompiler
from sgl_engram.grammar.errors import GrammarError

MAX_CHARACTERS = 2**26  # of one request; each of its samples takes a copy to the scheduler


class Grammars:
    """Its methods are slow, and may run on any thread. They return what `Guidance.grammar` holds."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._check = functools.lru_cache(CACHED_GRAMMARS)(compiler.check)

    def for_options(self, options: SamplingOptions) -> str:
        try:
            if options.regex:
                return self._check("regex", options.regex)
            if options.ebnf:
                return self._check("ebnf", options.ebnf)
            return self._check("json_schema", json.dumps(options.schema()))
        except GrammarError as error:
            raise RequestError(str(error)) from None
        except RecursionError:
            raise RequestError("The json_schema is nested too deeply.") from None

    def for_chat(self, template: ChatTemplate, rules: CallRules, options: SamplingOptions) -> str:
        grammar = self._for_calls(template, rules, options) if rules.tools else self.for_options(options)
        check_grammar_characters(options.n * len(grammar))
        return grammar

    def _for_calls(self, template: ChatTemplate, rules: CallRules, options: SamplingOptions) -> str:
        if options.regex or options.ebnf:
            raise RequestError("`regex` and `ebnf` leave no room for tool calls. Set `tool_choice` to none.")
        answer = options.schema()
        if rules.required:
            # A forced call should fit its schema too, but only a strict tool is refused if that cannot be done.
            with contextlib.suppress(ChatError, GrammarError):
                return self._check("lark", template.call_grammar(rules, answer, loose_schemas=True))
        try:
            return self._check("lark", template.call_grammar(rules, answer, loose_schemas=False))
        except ChatError as error:
            raise RequestError(str(error)) from None
        except GrammarError as error:
            raise RequestError(f"The schemas of the tools cannot be enforced. {error}") from None


def check_grammar_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        raise RequestError(f"The samples of one request may have {MAX_CHARACTERS} characters of grammar in all.")
