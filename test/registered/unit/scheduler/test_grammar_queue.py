"""A request waits for its grammar outside the scheduler."""

import threading
import unittest
from types import SimpleNamespace
from unittest import mock

from sgl_engram.grammar.guide import Guides
from sgl_engram.protocol.messages import Cancel, Control, Generate, Guidance, Pause, SamplingParams
from sgl_engram.scheduler.grammar_queue import GrammarQueue
from testkit.processes import wait_until
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=2, suite="base-a-test-cpu")


def request(number, grammar=None):
    return Generate(number, [1], SamplingParams(1), guidance=grammar and Guidance(grammar))


class TestGrammarGate(unittest.TestCase):
    def setUp(self):
        self.may_compile, self.compiled, self.other_rank = threading.Event(), [], 99
        self.addCleanup(self.may_compile.set)

        def matcher(grammar):
            self.may_compile.wait()
            self.compiled.append(grammar)
            return mock.Mock()

        group = SimpleNamespace(all_gather_integers=lambda own: [own, [self.other_rank]])
        self.gate = GrammarQueue(Guides(SimpleNamespace(matcher=matcher, tokenizer=None)), group)

    def sift(self, *messages):
        return [message for message, _ in self.gate.sift(list(messages))]

    def test_others_pass_and_a_cancelled_grammar_is_never_compiled(self):
        self.assertEqual(self.sift(request(0, "a"), request(1), request(2, "b"), request(3, "c")), [request(1)])
        self.assertEqual(self.sift(Cancel([2])), [Cancel([2])])
        self.other_rank = 0
        self.may_compile.set()
        wait_until(lambda: all(guide.ready for _, guide in self.gate._held.values()))
        self.assertEqual((self.sift(), self.gate.busy, self.compiled), ([], True, ["a", "c"]))
        self.other_rank = 2
        self.assertEqual((self.sift(), self.gate.busy), ([request(0, "a"), request(3, "c")], False))

    def test_an_aborting_pause_reaches_held_requests(self):
        pause = Control(0, Pause("abort"))
        self.assertEqual(self.sift(request(0, "a"), pause), [request(0, "a"), pause])


if __name__ == "__main__":
    unittest.main()
