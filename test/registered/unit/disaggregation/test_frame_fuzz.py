"""Damaged frames, from a peer that has passed the handshake, end that peer's requests and nothing else."""

import contextlib
import copy
import random
import socket
import threading
import unittest
from unittest import mock

import msgspec
from msgspec.structs import replace

from sgl_engram.disaggregation import connection, frames
from sgl_engram.disaggregation.channel import request_digests
from sgl_engram.disaggregation.kv_staging import allocate, pool_pieces, ring_pieces
from sgl_engram.protocol.messages import Finish, Output, TokenLogprobs
from testkit.fixtures import text_goldens
from testkit.pair import Half, hand_off, request_for, turn_until
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=20, suite="base-a-test-cpu")

GOLDEN = text_goldens()["len17"]
SCORE = TokenLogprobs(-1.0)
ODD = [None, True, -1, 0, 1, 2**31, 2**63, 0.5, float("nan"), "", "kv.2", b"", b"\0" * 5, [], [1, 2], [[]], {}]
ROUNDS = 150


def damage(draw, value):
    """`value`, which is built of lists and dicts, with one part replaced, repeated or left out."""
    if not (isinstance(value, list | dict) and value) or draw.random() < 0.1:
        return draw.choice(ODD)
    value = copy.copy(value)
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if draw.random() < 0.2:
        del value[key]
    elif isinstance(value, list) and draw.random() < 0.3:
        value.append(value[key])
    else:
        value[key] = damage(draw, value[key])
    return value


def wire(frame, draw=None):
    plain = msgspec.msgpack.decode(msgspec.msgpack.encode(frame))
    body = bytearray(msgspec.msgpack.encode(damage(draw, plain) if draw and draw.random() < 0.8 else plain))
    if draw and draw.random() < 0.2:
        body[draw.randrange(len(body))] = draw.randrange(256)
    return len(body).to_bytes(4, "little") + body


def read(peer):
    size = int.from_bytes(peer.recv(4, socket.MSG_WAITALL), "little")
    return msgspec.msgpack.decode(peer.recv(size, socket.MSG_WAITALL), type=frames.Frame)


class TestDamagedFrames(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.prefill, cls.decode = Half("prefill"), Half("decode", disable_radix_cache=True)

    def setUp(self):
        self.enterContext(self.assertNoLogs("sgl_engram.disaggregation", "ERROR"))  # none but the errors it expects

    def tearDown(self):
        (reply,) = hand_off(self.prefill, self.decode, request_for(self.prefill, GOLDEN.input_ids, 3))
        self.assertEqual(reply.tokens, GOLDEN.greedy_ids[:3])

    def answer_decode(self, results, draw=None):
        """Plays a prefill server, with one frame damaged if there is a `draw`. Returns decode's reply."""
        spec, length = self.decode.runner.pools.spec, len(GOLDEN.input_ids)
        request = request_for(self.prefill, GOLDEN.input_ids, 1)
        sizes = {
            each.name: allocate(spec, each, "meta").nbytes
            for each in [*pool_pieces(spec, 0, length), *ring_pieces(spec, length)]
        }
        script = [
            (frames.Matched(request.id), b""),
            (frames.Begin(request.id, self.decode.handoffs._weights), b""),
            *((frames.Chunk(request.id, name, size), bytes(size)) for name, size in sizes.items()),
            *((frames.Results(request.id, output), b"") for output in results),
        ]
        damaged = draw and draw.choice([draw.randrange(len(script)), len(script) - 1])
        tape = b"".join(wire(f, draw if at == damaged else None) + rest for at, (f, rest) in enumerate(script))

        def play(listener):
            with listener.accept()[0] as peer, contextlib.suppress(OSError):
                peer.sendall(wire(frames.Challenge(frames.VERSION, b"")))
                peer.sendall(wire(frames.Welcome(connection.proof("", b"prefill", read(peer).nonce))) + tape)
                peer.shutdown(socket.SHUT_WR)
                while peer.recv(1 << 16):
                    pass

        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=play, args=(listener,), daemon=True).start()
            reply = self.decode.accept(replace(request, room=replace(request.room, port=listener.getsockname()[1])))
            turn_until(lambda: reply.finish, self.decode)
        return reply

    def test_from_a_prefill_server(self):
        results = [Output(0, [5], [SCORE], finish=Finish("length"))]
        self.assertEqual(self.answer_decode(results).tokens, [5])
        replies = [self.answer_decode(results, random.Random(seed)) for seed in range(ROUNDS)]
        failed = [reply.finish for reply in replies if reply.finish.reason == "error"]
        self.assertGreater(len(failed), ROUNDS / 2)
        self.assertEqual({finish.status for finish in failed}, {502})
        for reply in replies:
            self.assertEqual((len(reply.tokens), len(reply.logprobs)), (reply.finish.reason != "error",) * 2)

    def test_results_that_the_request_did_not_ask_for(self):
        last = Output(0, [5], [SCORE], finish=Finish("length"))
        for results in [
            [Output(0, [5], [SCORE]), last],
            [Output(0, prompt_logprobs=[SCORE]), last],
            [Output(0, routing=b"\0" * 4), last],
            [replace(last, token_ids=[], logprobs=[])],
            [replace(last, token_ids=[10**6])],
            [replace(last, logprobs=[])],
            [replace(last, logprobs=[replace(SCORE, top_ids=[-1])])],
        ]:
            reply = self.answer_decode(results)
            self.assertEqual((reply.tokens, reply.finish.status), ([], 502), results)

    def test_from_a_decode_server(self):
        settings = self.decode.handoffs._own.settings
        self.enterContext(mock.patch.object(connection, "TICK_S", 0.01))
        for seed in range(ROUNDS):
            draw, request = random.Random(seed), request_for(self.prefill, [5], 1)
            reply = self.prefill.accept(request)
            with (
                mock.patch.object(self.prefill, "step"),  # the peer leaves before any state could be sent
                self.prefill.impatient(bootstrap=0.02),
                socket.create_connection(("127.0.0.1", self.prefill.port)) as peer,
            ):
                script = [
                    frames.Hello(b"", connection.proof("", b"decode", read(peer).nonce), settings, ["windows"]),
                    frames.Open(0, (request.room.number, 0), request_digests(request)),
                    frames.Start(0),
                ]
                damaged = draw.choice(script)
                peer.sendall(b"".join(wire(frame, draw if frame is damaged else None) for frame in script))
                peer.shutdown(socket.SHUT_WR)
                turn_until(lambda reply=reply: reply.finish, self.prefill)
            self.assertIn(reply.finish.status, (400, 502, 504), reply.finish)


if __name__ == "__main__":
    unittest.main()
