"""A request waits for its grammar outside the scheduler."""

import threading
import unittest
from types import SimpleNamespace

from sgl_engram.distributed.completions import Completions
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
        self.may_compile, self.other_rank = threading.Event(), 1
        self.addCleanup(self.may_compile.set)

        def matcher(grammar):
            return grammar == "cheap" or self.may_compile.wait()

        self.completions = Completions(2)
        self.gate = GrammarQueue(Guides(SimpleNamespace(matcher=matcher, tokenizer=None)), self.completions)

    def sift(self, *messages):
        own = self.completions.report()
        self.completions.settle([own, own * self.other_rank])
        return [message for message, _ in self.gate.sift(list(messages))]

    def test_a_request_waits_for_its_own_grammar_on_every_rank_and_for_no_other(self):
        costly = [request(number, f"costly {number}") for number in range(20)]
        self.other_rank = 0
        self.assertEqual(self.sift(*costly, request(20), request(21, "cheap")), [request(20)])
        self.assertEqual(self.sift(Cancel([0])), [Cancel([0])])
        wait_until(self.gate._held[21][1].compiled.done)
        self.assertEqual(self.sift(), [])
        self.other_rank = 1
        self.assertEqual((self.sift(), self.gate.busy), ([request(21, "cheap")], True))
        self.may_compile.set()
        wait_until(lambda: all(guide.compiled.done() for _, guide in self.gate._held.values()))
        self.assertEqual((self.sift(), self.gate.busy), (costly[1:], False))
        self.other_rank = 0
        self.assertEqual(self.sift(request(22, "cheap")), [request(22, "cheap")])  # all are known to have it

    def test_an_aborting_pause_reaches_held_requests(self):
        pause = Control(0, Pause("abort"))
        self.assertEqual(self.sift(request(0, "a"), pause), [request(0, "a"), pause])


if __name__ == "__main__":
    unittest.main()
