"""A request split between two servers gets the single server's answer, or a prompt error on both."""

import contextlib
import importlib.util
import random
import socket
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from msgspec.structs import replace

from sgl_engram.configs.allowed_hosts import AllowedHosts
from sgl_engram.disaggregation import connection, frames
from sgl_engram.disaggregation import decode as decode_side
from sgl_engram.model_executor.ngram_embedding_manager import NgramEmbeddingManager
from sgl_engram.models.deepseek.dspark import DSpark
from sgl_engram.protocol.messages import (
    Cancel,
    Continue,
    Control,
    Describe,
    Finish,
    FlushCache,
    HoldHandoffs,
    Pause,
    RejectRooms,
    ReleaseHandoffs,
    SetWeightVersion,
)
from testkit.drafts import DRAFTS
from testkit.fixtures import TINY_CHECKPOINT, golden_tensors, text_goldens
from testkit.pair import Half, hand_off, request_for, turn_until
from testkit.registry import register_cpu_ci, register_cuda_ci
from testkit.replies import assert_close
from testkit.trainer import read_tensors, retrained, write_checkpoint

register_cpu_ci(est_time=40, suite="base-a-test-cpu")
register_cuda_ci(est_time=40, stage="base-b", runner_config="1-gpu-small")

GOLDENS = text_goldens()


def peers_of(half):
    peers = half.handoffs._peers
    return list(peers.values() if isinstance(peers, dict) else peers)


def open_sockets():
    count = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += str(link.readlink()).startswith("socket:")
    return count


class PairTest(unittest.TestCase):
    FLAGS = {}

    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(mock.patch.object(connection, "TICK_S", 0.2))
        cls.prefill = Half("prefill", chunked_prefill_size=101, enable_return_routed_experts=True, **cls.FLAGS)
        cls.decode = Half("decode", page_size=32, enable_return_routed_experts=True, **cls.FLAGS)

    def tearDown(self):
        halves = self.prefill, self.decode
        for half in halves:
            half.turn()
        turn_until(lambda: not any(half.handoffs._handoffs or half.scheduler.busy for half in halves), *halves)
        sender, receiver = (half.handoffs for half in halves)
        self.assertFalse(sender._runs or sender._early or sender._scheduled or receiver._scheduled or receiver._staged)

    def request(self, name="len33", tokens=6, **asks):
        return request_for(self.prefill, GOLDENS[name].input_ids, tokens, **asks)

    def assert_golden(self, reply, name, tokens=6):
        self.assertEqual(reply.tokens, GOLDENS[name].greedy_ids[:tokens], reply.finish)
        assert_close(reply.logprobs, GOLDENS[name].greedy_logprobs[:tokens])


class TestNewWeights(PairTest):
    """Both servers start each test on other weights, and the goldens are those of the weights that they are given."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        folder = cls.enterClassContext(tempfile.TemporaryDirectory())
        cls.old = write_checkpoint(folder, TINY_CHECKPOINT, retrained(read_tensors(TINY_CHECKPOINT)))

    def setUp(self):
        for half in (self.prefill, self.decode):
            half.update(self.old)
        self.asked = self.request("len301", prompt_start=0)

    def update_and_check(self, mode):
        halves, reply = (self.prefill, self.decode), self.decode.replies.expect(self.asked.id)
        for half in halves:
            half.command(Pause(mode))
        for half in halves:
            half.update(TINY_CHECKPOINT)
        for half in halves:
            half.command(Continue())
        turn_until(lambda: reply.finish and self.prefill.replies[self.asked.id].finish, *halves)
        self.assert_golden(reply, "len301")
        assert_close(reply.prompt_logprobs, GOLDENS["len301"].next_logprobs)
        self.assert_golden(hand_off(*halves, self.request("len301"))[0], "len301")  # from the caches

    def test_a_prompt_that_is_half_sent_starts_over(self):
        for mode in ("retract", "in_place"):
            self.setUp()
            self.prefill.accept(self.asked), self.decode.accept(self.asked)
            with mock.patch.object(self.prefill, "step"):
                turn_until(lambda: self.decode.handoffs._staged, self.prefill, self.decode)
            self.prefill.turn(), self.prefill.turn()
            with mock.patch.object(self.prefill, "step"):
                state = lambda: self.decode.handoffs._handoffs[self.asked.id].state  # noqa: E731
                turn_until(lambda state=state: state() and state().outputs, self.prefill, self.decode)
            self.update_and_check(mode)

    def test_state_in_decodes_queue_is_computed_again(self):
        self.prefill.accept(self.asked), self.decode.accept(self.asked)
        with mock.patch.object(self.decode, "step"):
            turn_until(lambda: self.decode.scheduler.busy, self.prefill, self.decode)
        self.update_and_check("retract")

    def test_state_that_arrives_during_decodes_pause_is_computed_again(self):
        stub, _ = self.prefill.accept(self.asked), self.decode.accept(self.asked)
        with mock.patch.object(self.prefill, "step"):
            turn_until(lambda: self.decode.handoffs._staged, self.prefill, self.decode)
        self.decode.command(Pause("retract"))
        turn_until(lambda: stub.finish, self.prefill, self.decode)
        self.update_and_check("retract")

    def test_a_return_to_the_weights_under_which_a_request_came(self):
        halves = self.prefill, self.decode
        self.decode.update(TINY_CHECKPOINT)
        self.decode.accept(self.asked)
        self.decode.turn()
        self.decode.update(self.old)
        stub = self.prefill.accept(self.asked)
        with mock.patch.object(self.prefill, "step"):
            turn_until(lambda: self.decode.handoffs._staged, *halves)
        self.decode.command(Pause("retract"))
        turn_until(lambda: stub.finish, *halves)
        self.update_and_check("retract")

    def test_a_prompt_that_ran_before_its_other_half_came_runs_again(self):
        self.prefill.accept(self.asked)
        self.prefill.turn()
        self.prefill.drain()
        self.decode.command(Pause("retract"))
        self.prefill.command(Pause("retract"))
        self.decode.accept(self.asked)
        self.update_and_check("retract")

    def test_an_update_waits_only_for_what_the_scheduler_has(self):
        lonely, running = self.request(), self.request(tokens=20)
        self.decode.accept(lonely), self.prefill.accept(running)
        reply = self.decode.accept(running)
        turn_until(lambda: reply.tokens, self.prefill, self.decode)
        self.assertEqual(self.decode.command(HoldHandoffs()).error, "1 requests are running.")
        turn_until(lambda: reply.finish, self.decode)
        self.assertIsNone(self.decode.command(HoldHandoffs()).error)
        self.decode.command(ReleaseHandoffs("Half done."))
        self.assertEqual(self.decode.replies[lonely.id].finish, Finish("error", "Half done.", 503))


class TestAnswers(PairTest):
    def test_every_prompt_with_all_its_results(self):
        self.prefill.poison_free_memory()
        self.decode.poison_free_memory()
        requests = [self.request(name, prompt_start=0, routing_start=0) for name in GOLDENS]
        for (name, golden), reply in zip(GOLDENS.items(), hand_off(self.prefill, self.decode, *requests), strict=True):
            self.assert_golden(reply, name)
            assert_close(reply.prompt_logprobs, golden.next_logprobs)
            self.assertEqual(reply.routing_rows(12, 3).tolist(), golden.routed_experts[: len(golden.input_ids) + 5])
        for request in requests:
            stub = self.prefill.replies[request.id]
            self.assertEqual(
                (stub.finish.reason, stub.tokens, stub.prompt_logprobs, stub.routing), ("length", [], [], b"")
            )

    def test_a_hit_on_prefill_is_reported_by_decode(self):
        for cached in (0, 296):
            (reply,) = hand_off(self.prefill, self.decode, replace(self.request("len301"), cache_salt="hit"))
            self.assert_golden(reply, "len301")
            self.assertEqual(reply.cached_tokens, cached)

    def test_replies_of_no_token_and_of_one(self):
        stop = (GOLDENS["len33"].greedy_ids[0],)
        requests = self.request(tokens=0, prompt_start=0), self.request(tokens=1), self.request(stop_token_ids=stop)
        scored, limited, stopped = hand_off(self.prefill, self.decode, *requests)
        assert_close(scored.prompt_logprobs, GOLDENS["len33"].next_logprobs)
        self.assertEqual(
            [(len(r.tokens), r.finish.reason) for r in (scored, limited, stopped)],
            [(0, "length"), (1, "length"), (1, "stop")],
        )

    def test_results_from_any_start(self):
        cases = [(tokens, start) for tokens in (0, 2) for start in (5, 16, 17)]
        requests = [self.request("len17", tokens, prompt_start=start, routing_start=start) for tokens, start in cases]
        for (tokens, start), reply in zip(cases, hand_off(self.prefill, self.decode, *requests), strict=True):
            assert_close(reply.prompt_logprobs, GOLDENS["len17"].next_logprobs[start:])
            self.assertEqual(reply.routing_rows(12, 3).tolist(), GOLDENS["len17"].routed_experts[start : 16 + tokens])

    def test_penalties_count_the_first_token(self):
        controls = {"logit_bias": {7: 30.0, 8: 25.0}, "presence_penalty": 20.0}
        self.assertEqual(hand_off(self.prefill, self.decode, self.request(tokens=2, **controls))[0].tokens, [7, 8])

    def test_history_must_be_seeded(self):
        with mock.patch.object(NgramEmbeddingManager, "seed"), self.assertRaises(AssertionError):
            self.assert_golden(hand_off(self.prefill, self.decode, self.request("len17"))[0], "len17")

    def test_a_request_retracted_on_decode_resumes_there(self):
        request = self.request("len301", 12, routing_start=0)
        self.prefill.accept(request)
        reply = self.decode.accept(request)
        turn_until(lambda: len(reply.tokens) > 2, self.prefill, self.decode)
        self.decode.inbox += [Control(0, command) for command in (Pause("retract"), FlushCache(), Continue())]
        turn_until(lambda: reply.finish, self.decode)
        self.assert_golden(reply, "len301", 12)
        self.assertEqual(
            (reply.retractions, reply.routing_rows(12, 3).tolist()), (1, GOLDENS["len301"].routed_experts[:312])
        )

    def test_only_decode_speculates(self):
        tensors, draft, seen = golden_tensors(), DSpark.__call__, []
        name = max(
            (name for name in GOLDENS if f"{name}.draft.logits" in tensors),
            key=lambda name: len(GOLDENS[name].input_ids),
        )

        def rejected(dspark, anchors, step, draw):
            guesses, confidence = draft(
                dspark, anchors, step, lambda logits, i: seen.append(logits[0]) or draw(logits, i)
            )
            return torch.zeros_like(guesses), confidence

        decode = Half("decode", disable_overlap_schedule=True, **DRAFTS, **self.FLAGS)
        decode.poison_free_memory()
        with mock.patch.object(DSpark, "__call__", rejected):
            self.assert_golden(hand_off(self.prefill, decode, self.request(name))[0], name)
        assert_close(torch.stack(seen[5:10]).cpu(), tensors[f"{name}.draft.logits"][0])

    def test_an_arrival_costs_running_requests_no_step(self):
        first, second = self.request(tokens=20), self.request("len17", 1)
        steps = self.decode.scheduler.load().num_steps
        running, joining = hand_off(self.prefill, self.decode, first, second)
        self.assert_golden(running, "len33", 20)
        self.assert_golden(joining, "len17", 1)
        self.assertEqual(self.decode.scheduler.load().num_steps - steps, 19)

    def test_both_halves_count_what_was_handed_over(self):
        def totals(half):
            half.inbox.append(Control(0, Describe()))
            half.turn()
            load = half.replies.control.load
            return np.array([load.num_finished_handoffs, load.handoff_bytes, load.handoff_seconds])

        halves = self.prefill, self.decode
        before = [totals(half) for half in halves]
        hand_off(*halves, self.request("len17"))
        sent, received = (totals(half) - earlier for half, earlier in zip(halves, before, strict=True))
        # In float32: 8 + 8 + 17 entries of KV and of index keys, 17 window rows in 12 layers, and two open pairs.
        config = self.decode.config.family
        values = 33 * (config.head_dim + config.index_head_dim) + (17 * 12 + 2 * 2) * config.head_dim
        self.assertEqual([list(each[:2]) for each in (sent, received)], [[1, 4 * values]] * 2)
        self.assertTrue(sent[2] > 0 < received[2])

    def test_a_batch_does_not_keep_staging_from_a_later_request(self):
        requests = [
            *(replace(self.request("len1", 1), batch_index=index) for index in range(8)),
            self.request("len2", 1),
        ]
        with mock.patch.object(decode_side, "STAGED_BYTES", 1):
            *batch, later = [self.decode.accept(request) for request in requests]
            self.prefill.command(Pause("in_place"))
            stubs = [self.prefill.accept(request) for request in requests]
            turn_until(lambda: any(len(peer.matched) >= 8 for peer in peers_of(self.decode)), self.prefill, self.decode)
            self.prefill.command(Continue())
            turn_until(lambda: later.finish, self.prefill, self.decode)
            self.assertLessEqual(sum(bool(reply.finish) for reply in batch), 3)
            turn_until(lambda: all(reply.finish for reply in batch + stubs), self.prefill, self.decode)

    def test_a_higher_priority_gets_staging_first(self):
        requests = [replace(self.request("len1", 1), priority=priority) for priority in (0, 0, 0, 0, 0, 3)]
        with mock.patch.object(decode_side, "STAGED_BYTES", 1):
            self.prefill.command(Pause("in_place"))
            turn_until(lambda: all(peer.paused for peer in peers_of(self.decode)), self.decode)
            *others, urgent = [self.decode.accept(request) for request in requests]
            stubs = [self.prefill.accept(request) for request in requests]
            turn_until(lambda: any(len(peer.matched) == 6 for peer in peers_of(self.decode)), self.prefill, self.decode)
            self.prefill.command(Continue())
            turn_until(lambda: urgent.finish, self.prefill, self.decode)
            self.assertFalse(any(reply.finish for reply in others))
            turn_until(lambda: all(reply.finish for reply in others + stubs), self.prefill, self.decode)

    def test_staging_is_taken_in_turn(self):
        with mock.patch.object(decode_side, "STAGED_BYTES", 1):
            for reply in hand_off(self.prefill, self.decode, *(self.request() for _ in range(3))):
                self.assert_golden(reply, "len33")


class TestFaults(PairTest):
    def assert_fails(self, reply, status, pattern, *halves):
        turn_until(lambda: reply.finish, self.prefill, self.decode, *halves)
        self.assertEqual((reply.finish.reason, reply.finish.status), ("error", status), reply.finish)
        self.assertRegex(reply.finish.message, pattern)

    def test_an_abort_at_any_moment_ends_the_other_half(self):
        for aborting, other in [(self.prefill, self.decode), (self.decode, self.prefill)]:
            for turns in (2, 3, 5):
                request = replace(self.request("len700"), cache_salt=f"{id(other)} {turns}")
                aborting.accept(request)
                reply = other.accept(request)
                turn_until(lambda: self.prefill.handoffs._runs, self.prefill, self.decode)
                for _ in range(turns):
                    self.prefill.turn()
                aborting.inbox.append(Cancel([request.id]))
                turn_until(lambda reply=reply: reply.finish, self.prefill, self.decode)
                self.assertRegex(reply.finish.message, "aborted")
        self.assert_golden(hand_off(self.prefill, self.decode, self.request())[0], "len33")

    def test_a_refusal_reaches_a_half_that_comes_later(self):
        for refusing, other in [(self.prefill, self.decode), (self.decode, self.prefill)]:
            request = self.request()
            refusing.inbox.append(RejectRooms([request.room], "too long"))
            turn_until(lambda request=request: (request.room.number, 0) in self.prefill.handoffs._unmatched, refusing)
            self.assert_fails(other.accept(request), 400, "too long")

    def test_an_abort_before_decode_has_dialled(self):
        request = self.request()
        reply = self.prefill.accept(request)
        self.decode.inbox += [request, Cancel([request.id])]
        turn_until(lambda: reply.finish, self.prefill, self.decode)
        self.assertEqual(reply.finish.reason, "abort")

    def test_a_half_that_waits_alone_takes_no_staging(self):
        lonely = self.request()
        self.decode.accept(lonely)
        with mock.patch.object(decode_side, "STAGED_BYTES", 1):
            self.assert_golden(hand_off(self.prefill, self.decode, self.request())[0], "len33")
        self.decode.inbox.append(Cancel([lonely.id]))

    def test_only_one_prompt_runs_before_its_peer_has_come(self):
        first, second = requests = self.request(), self.request("len17")
        steps = self.prefill.scheduler.load().num_steps
        stubs = [self.prefill.accept(request) for request in requests]
        turn_until(lambda: self.prefill.scheduler.load().num_steps > steps, self.prefill)
        self.assertEqual([run.handoff.request.id for run in self.prefill.handoffs._runs.values()], [first.id])
        replies = [self.decode.accept(request) for request in (second, first)]
        turn_until(lambda: all(reply.finish for reply in stubs + replies), self.prefill, self.decode)
        self.assert_golden(replies[0], "len17")
        self.assert_golden(replies[1], "len33")

    def test_a_prefill_that_is_alive_but_stuck(self):
        for impatient in (self.prefill, self.decode):
            with impatient.impatient(waiting=0.05), mock.patch.object(self.prefill, "step"):
                request = self.request()
                for reply in [half.accept(request) for half in (self.prefill, self.decode)]:
                    self.assert_fails(reply, 504, "the state .* within 0.05 s")

    def test_a_half_that_never_comes(self):
        for impatient, alone in [(self.prefill, self.prefill), (self.prefill, self.decode), (self.decode, self.decode)]:
            with impatient.impatient(bootstrap=0.05):
                self.assert_fails(alone.accept(self.request()), 504, "did not come within 0.05 s")

    def test_no_deadline_runs_during_either_servers_pause(self):
        hand_off(self.prefill, self.decode, self.request())
        for paused, other in [(self.prefill, self.decode), (self.decode, self.prefill)]:
            paused.command(Pause("in_place"))
            turn_until(lambda other=other: any(peer.paused for peer in peers_of(other)), other)
            request = self.request()
            with other.impatient(bootstrap=2 * connection.TICK_S):
                other.accept(request)
                other.turn()
            time.sleep(4 * connection.TICK_S)
            paused.accept(request)
            paused.command(Continue())
            turn_until(lambda request=request: self.decode.replies[request.id].finish, self.prefill, self.decode)
            self.assert_golden(self.decode.replies[request.id], "len33")

    def test_a_stuck_prefill_server_keeps_no_staging_from_another(self):
        stuck = Half("prefill")
        with mock.patch.object(decode_side, "STAGED_BYTES", 1), mock.patch.object(stuck, "step"):
            request = request_for(stuck, [5, 6], 2)
            stuck.accept(request), self.decode.accept(request)
            turn_until(lambda: self.decode.handoffs._staged, stuck, self.decode)
            self.assert_golden(hand_off(self.prefill, self.decode, self.request())[0], "len33")
        self.decode.inbox.append(Cancel([request.id]))

    def test_waiting_requests_share_one_connection_and_reach_no_scheduler(self):
        hand_off(self.prefill, self.decode, self.request())
        sockets, requests = open_sockets(), [self.request("len1") for _ in range(3000)]
        with mock.patch.object(self.prefill, "step"):
            for request in requests:
                self.prefill.accept(request), self.decode.accept(request)
            started, peer = 256, self.decode.handoffs._peers["127.0.0.1", self.prefill.port]
            turn_until(lambda: len(peer.matched) == len(requests) - started, self.prefill, self.decode)
            turn_until(lambda: self.prefill.scheduler.load().num_waiting_reqs >= started, self.prefill)
            self.assertLessEqual(self.prefill.scheduler.load().num_waiting_reqs, started + 1)  # one may run early
            self.assertLessEqual(open_sockets(), sockets)
            self.assertFalse(self.decode.scheduler.busy)
            self.assertEqual(
                [half.command(Describe()).load.num_waiting_reqs for half in (self.prefill, self.decode)], [3000] * 2
            )
            self.decode.inbox.append(Cancel([request.id for request in requests]))
            turn_until(lambda: not self.prefill.handoffs._handoffs, self.prefill, self.decode)

    def test_peers_that_differ(self):
        cases = {"weight_version": "2", "dtype": "bfloat16", "disaggregation_secret": "x", "load_format": "dummy"}
        for (flag, value), named in zip(
            cases.items(), ["--weight-version", "--dtype", "--disaggregation-secret", "model weights"], strict=True
        ):
            decode = Half("decode", disable_cuda_graph=True, **{flag: value})
            request = self.request()
            halves = [decode] if flag == "disaggregation_secret" else [decode, self.prefill]  # a stranger has no say
            for reply in [half.accept(request) for half in halves]:
                self.assert_fails(reply, 502, f"differ in {named}", decode)

    def test_a_new_weight_version_is_refused_until_both_have_it(self):
        def relabel(half, version):
            half.inbox.append(Control(0, SetWeightVersion(version, 0)))
            half.turn()

        for version in ("2", "default"):
            relabel(self.prefill, version)
            request = self.request()
            for reply in [half.accept(request) for half in (self.prefill, self.decode)]:
                self.assert_fails(reply, 502, f"differ in --weight-version: prefill has '{version}'")
            relabel(self.decode, version)
            self.assert_golden(hand_off(self.prefill, self.decode, self.request())[0], "len33")

    def test_halves_that_differ(self):
        for named, change in {
            "prompts": {"input_ids": [5, 6]},
            "routed experts": {"routing_start": 0},
            "logprobs": {"logprobs": None},
        }.items():
            request = self.request()
            for reply in (self.prefill.accept(replace(request, **change)), self.decode.accept(request)):
                self.assert_fails(reply, 400, f"different .*{named}")

    def test_a_silent_peer_and_an_absent_one(self):
        with socket.create_server(("127.0.0.1", 0)) as mute, mock.patch.object(connection, "SILENCE_S", 1):
            port, request = mute.getsockname()[1], self.request()
            self.assert_fails(
                self.decode.accept(replace(request, room=replace(request.room, port=port))), 504, "silent"
            )
        request = self.request()
        self.assert_fails(
            self.decode.accept(replace(request, room=replace(request.room, port=port))), 502, "cannot be reached"
        )

    def test_junk_on_the_bootstrap_port_harms_nothing(self):
        draw = random.Random(0)
        for size in range(40):
            with socket.create_connection(("127.0.0.1", self.prefill.port)) as stranger:
                stranger.sendall(draw.choice([size, 2**32 - 1]).to_bytes(4, "little") + draw.randbytes(size))
        self.assert_golden(hand_off(self.prefill, self.decode, self.request())[0], "len33")


@unittest.skipUnless(importlib.util.find_spec("nixl_cu12"), "needs the nixl extra")
class TestNixl(PairTest):
    FLAGS = {"disaggregation_transfer_backend": "nixl"}

    test_only_decode_speculates = TestAnswers.test_only_decode_speculates

    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(mock.patch.dict("os.environ", UCX_TLS="tcp", UCX_NET_DEVICES="lo"))
        cls.enterClassContext(mock.patch.object(frames, "CHUNK_BYTES", 10_001))
        super().setUpClass()

    def test_a_delayed_read_keeps_its_buffers_from_a_newcomer(self):
        source, target = (half.handoffs._own.transport for half in (self.prefill, self.decode))
        other, request, buffers = Half("prefill", **self.FLAGS), self.request("len17"), len(target._free)
        with mock.patch.object(source._agent, "get_new_notifs", return_value={}):  # without it, nothing is served
            stub, _ = self.prefill.accept(request), self.decode.accept(request)
            turn_until(lambda: len(target._free) < buffers, self.prefill, self.decode)
            self.decode.inbox.append(Cancel([request.id]))
            turn_until(lambda: stub.finish, self.prefill, self.decode)
            newcomer = hand_off(other, self.decode, request_for(other, GOLDENS["len33"].input_ids, 6))
            self.assertLess(len(target._free), buffers)
        turn_until(lambda: min(len(source._free), len(target._free)) >= buffers)
        self.assert_golden(newcomer[0], "len33")
        self.assert_golden(hand_off(self.prefill, self.decode, self.request())[0], "len33")


class TestAllowedHosts(unittest.TestCase):
    def test_loopback_and_what_is_listed(self):
        hosts = AllowedHosts("Prefill-0, 192.0.2.0/24 2.2.2.2")
        self.assertTrue(all(map(hosts.admits, ["127.0.0.1", "::1", "LOCALHOST", "prefill-0", "192.0.2.7"])))
        self.assertFalse(any(map(hosts.admits, ["198.51.100.1", "prefill-1", "127.0.0.1.example", "2.2.2.2", ""])))


if __name__ == "__main__":
    unittest.main()
