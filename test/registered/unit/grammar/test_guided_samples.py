"""Grammars and reasoning budgets on the real model, whose random weights would follow neither unaided."""

import json
import unittest
from unittest import mock

from tokenizers import Tokenizer

from sgl_engram.grammar.compiler import GrammarCompiler
from sgl_engram.grammar.errors import GrammarError
from sgl_engram.grammar.guide import Guides, next_token_masks
from sgl_engram.protocol.messages import Continue, Control, Guidance, Pause
from testkit.fixtures import TINY_CHECKPOINT, text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=20, suite="base-a-test-cpu")
register_cuda_ci(est_time=20, stage="base-b", runner_config="1-gpu-small")

EOS = 1
TOKENIZER = Tokenizer.from_file(str(TINY_CHECKPOINT / "tokenizer.json"))
COMPILER = GrammarCompiler(TINY_CHECKPOINT / "tokenizer.json", 1536, [EOS])
END_OF_REASONING = TOKENIZER.token_to_id("</think>")
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
# Within the limits on one object, but too much for llguidance to follow.
WIDE = {"anyOf": [{"type": "object", "properties": {f"{side}{at}": {} for at in range(400)}} for side in "pq"]}


class TestGuidedSamples(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = InProcess(dtype="float32")

    def submit(self, guidance, tokens=120, **sampling):
        return self.server.submit([5, 6, 7], tokens, guidance=guidance, stop_token_ids=(EOS,), **sampling)

    def test_each_kind_beside_a_free_request(self):
        golden = text_goldens()["len17"]
        kinds = {"json_schema": json.dumps(SCHEMA), "regex": r"[a-c]{3}-é\d", "ebnf": 'root ::= "yes" | "no" [0-9]'}
        replies = [self.submit(Guidance(COMPILER.check(*kind)), temperature=1.0) for kind in kinds.items()]
        self.assertEqual(self.server.generate(golden.input_ids, 12).tokens, golden.greedy_ids[:12])
        self.assertEqual([reply.tokens[-1] for reply in replies], [EOS] * 3)
        as_json, as_regex, as_ebnf = (TOKENIZER.decode(reply.tokens) for reply in replies)
        self.assertIn(json.loads(as_json), [{"ok": True}, {"ok": False}])
        self.assertRegex(as_regex, r"^[a-c]{3}-é\d$")
        self.assertRegex(as_ebnf, r"^(yes|no\d)$")

    def test_the_grammar_starts_where_the_budget_ends_reasoning(self):
        grammar = COMPILER.check("regex", "ab")
        replies = [
            self.submit(Guidance(grammar, END_OF_REASONING, budget), logit_bias={EOS: 50}) for budget in range(4)
        ]
        self.server.drain()
        for budget, reply in enumerate(replies):
            self.assertEqual(reply.tokens.index(END_OF_REASONING), budget)
            self.assertEqual(TOKENIZER.decode(reply.tokens[budget + 1 :]), "ab")

    def test_a_budget_alone_changes_nothing_before_or_after_it(self):
        free, cut = self.submit(None, 3), self.submit(Guidance(None, END_OF_REASONING, 3), 7)
        self.server.drain()
        self.assertEqual(cut.tokens[:4], [*free.tokens, END_OF_REASONING])
        self.assertEqual(cut.tokens[4:], self.server.generate([5, 6, 7, *cut.tokens[:4]], 3).tokens)

    def test_a_grammar_spells_control_tokens_and_never_draws_them(self):
        controls = TOKENIZER.get_added_tokens_decoder()
        eager = {"logit_bias": dict.fromkeys(controls.keys() - {EOS}, 100)}
        spelled = self.submit(Guidance(COMPILER.check("regex", "</think>")), **eager)
        free = self.submit(Guidance(COMPILER.check("regex", ".{20}")), 3, **eager)
        self.server.drain()
        self.assertEqual(TOKENIZER.decode(spelled.tokens), "</think>")
        self.assertEqual(controls.keys() & {*spelled.tokens, *free.tokens}, {EOS})

    def test_a_least_length_holds_until_the_grammar_allows_no_more(self):
        guidance, least = Guidance(COMPILER.check("regex", "q{1,2}")), {"min_new_tokens": 9, "logit_bias": {EOS: 1e30}}
        replies = [self.submit(guidance, temperature=heat, top_p=0.9, **least) for heat in (0.0, 1e-6, 1e9)]
        self.server.drain()
        self.assertEqual([reply.tokens for reply in replies], [[*TOKENIZER.encode("qq").ids, EOS]] * 3)

    def test_a_retraction_keeps_the_place_in_the_grammar(self):
        reply = self.submit(Guidance(COMPILER.check("regex", "q{4}z{4}")))
        while self.server.scheduler.busy:
            self.server.step()
            for command in (Pause("retract"), Continue()):
                self.server.scheduler.handle(Control(0, command))
        self.assertEqual((TOKENIZER.decode(reply.tokens), reply.retractions), ("qqqqzzzz", 8))

    def test_samples_share_a_compilation_but_not_their_place_in_it(self):
        compiler, guidance = mock.Mock(wraps=COMPILER), Guidance(COMPILER.check("regex", "q"))
        guides = Guides(compiler)
        first = guides(guidance, [EOS])
        first.accept(letter := TOKENIZER.token_to_id("q"))
        masks = next_token_masks([first, guides(guidance, [EOS])], 1536)
        self.assertEqual([int.from_bytes(mask.tobytes(), "little") for mask in masks], [1 << EOS, 1 << letter])
        self.assertEqual(compiler.matcher.call_count, 1)

    def test_a_grammar_that_fails_in_the_middle_is_named_as_the_cause(self):
        nested = {"type": "object", "properties": {"abcdefgh": WIDE}, "required": ["abcdefgh"]}
        for kind, source, text, cause in (
            ("json_schema", json.dumps(nested), '{"abcdefgh":{"', "too complex to enforce: .*2000"),
            ("lark", 'start: "abcdefgh" X\nX: /a/ & /b/', "abcdefgh", "no text fits"),
        ):
            guide = Guides(COMPILER)(guidance := Guidance(COMPILER.check(kind, source)), [EOS])
            for drafts, expected in (("wrong", "^None"), (text, cause)):
                next_token_masks(list(guide.along(TOKENIZER.encode(drafts).ids)), 1536)
                self.assertRegex(str(guide.failure), expected)
            finish = self.server.generate([5], 400, guidance=guidance, stop_token_ids=(EOS,)).finish
            self.assertEqual((finish.reason, finish.status), ("error", 400))
            self.assertRegex(finish.message, cause)

    def test_bad_grammars_are_named(self):
        bad = [
            ("regex", "("),
            ("json_schema", "{"),
            ("json_schema", '{"type": "tree"}'),
            ("json_schema", json.dumps(WIDE)),
            ("ebnf", "root ::= a"),
            ("lark", "x"),
        ]
        for kind, source in bad:
            with self.subTest(kind), self.assertRaisesRegex(GrammarError, f"The {kind} cannot be used: .+"):
                COMPILER.check(kind, source)
        with self.assertRaisesRegex(GrammarError, "no text matches it$"):
            COMPILER.check("regex", r"[^\s\S]")

    def test_a_grammar_file_may_have_a_bom_and_crlf(self):
        clean = 'root ::= "a" rest\nrest ::= "b"\n'
        self.assertEqual(COMPILER.check("ebnf", clean.replace("\n", "\r\n")), COMPILER.check("ebnf", clean))


if __name__ == "__main__":
    unittest.main()
