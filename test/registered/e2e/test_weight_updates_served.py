"""Weight updates through the routes of a server of several ranks. The goldens say what the true weights answer."""

import contextlib
import re
import socket
import tempfile
import unittest
from unittest import mock

from testkit.drafts import DRAFT_FLAGS
from testkit.fixtures import REPOSITORY, TINY_CHECKPOINT, text_goldens
from testkit.processes import wait_until
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.replies import check_alone, request_for, serve, shortened
from testkit.server import HOST
from testkit.tables import CONFIGS
from testkit.trainer import Trainer, listed, read_tensors, retrained, write_checkpoint

register_cpu_ci(est_time=40, suite="base-b-test-cpu")

GOLDEN = shortened(text_goldens()["len33"], 4)
TRUE = read_tensors(TINY_CHECKPOINT)
OTHER = retrained(TRUE)
SOME = [name for name in TRUE if name.startswith(("layers.1.", "embed.", "head."))]


class Updates:
    FLAGS, RANKS, GROUPS = (), 2, ({},)

    @classmethod
    def setUpClass(cls):
        cls.other = write_checkpoint(cls.enterClassContext(tempfile.TemporaryDirectory()), TINY_CHECKPOINT, OTHER)
        cls.server = cls.enterClassContext(serve("--tp-size", cls.RANKS, "--page-size", 8, *cls.FLAGS, model=cls.other))
        cls.first = cls.ask()

    @classmethod
    def ask(cls):
        return cls.server.post("/generate", request_for(GOLDEN, **cls.GROUPS[0]))["output_ids"]

    def route(self, path):
        return lambda **fields: self.server.request("POST", path, fields)

    def load(self, folder, **fields):
        return self.route("/update_weights_from_disk")(model_path=str(folder), **fields)

    def trainer(self):
        routes = map(self.route, ["/init_weights_update_group", "/update_weights_from_distributed"])
        trainer = self.enterContext(contextlib.closing(Trainer(*routes, ranks=self.RANKS)))
        self.addCleanup(self.route("/destroy_weights_update_group"))
        return trainer

    def assert_true_weights(self, version):
        for group in self.GROUPS:
            info = check_alone(self.server, GOLDEN, **group)
            self.assertEqual((info["weight_version"], info["cached_tokens"]), (version, 0))

    def test_from_disk_and_from_a_trainer(self):
        self.assertNotEqual(self.first, GOLDEN.greedy_ids)
        self.assertEqual(self.load(TINY_CHECKPOINT, weight_version="1").status, 200)
        self.assert_true_weights("1")

        trainer = self.trainer()
        refusals = [
            self.load(self.other.parent, weight_version="bad"),
            self.route("/update_weights_from_distributed")(**listed(OTHER | {"stray": OTHER["norm.weight"]})),
        ]
        self.assertEqual([(reply.status, reply.json()["success"]) for reply in refusals], [(400, False)] * 2)
        self.assertEqual(check_alone(self.server, GOLDEN)["weight_version"], "1")

        trainer.close()
        trainer = self.trainer()
        self.assertEqual(trainer.send({name: OTHER[name] for name in SOME}).status, 200)
        self.assertNotEqual(self.ask(), GOLDEN.greedy_ids)
        scales = {name: TRUE[name] for name in SOME if name.endswith(".scale")}
        trainer.send({name: TRUE[name] for name in SOME if name not in scales})
        waiting = self.server.request("POST", "/generate", request_for(GOLDEN))
        self.assertEqual((waiting.status, b"has come without" in waiting.body), (503, True))
        trainer.send(scales, weight_version="2")
        self.assert_true_weights("2")


class TestTensorParallelWithSpeculation(Updates, unittest.TestCase):
    FLAGS = (*DRAFT_FLAGS, "--engram-config", CONFIGS["shared"])

    def test_a_call_that_never_reaches_the_ranks_closes_the_group_too(self):
        path, fields = "/update_weights_from_distributed", listed({"norm.weight": TRUE["norm.weight"]})
        for url, body in [(path, fields | {"weight_version": 7}), (path, b"{"), (f"{path}?flush_cache=0", fields)]:
            with self.subTest(url, body=body), contextlib.closing(self.trainer()) as trainer:
                trainer.broadcast_unannounced(OTHER["norm.weight"])
                self.assertEqual(self.server.request("POST", url, body).status, 400)
                self.assertIn(b"was closed", self.server.request("POST", path, fields).body)
                self.assertEqual(self.route("/destroy_weights_update_group")().status, 200)

    def test_a_call_that_is_cut_off_closes_the_group_too(self):
        path, trainer = "/update_weights_from_distributed", self.trainer()
        trainer.broadcast_unannounced(OTHER["norm.weight"])
        with socket.create_connection((HOST, self.server.port)) as connection:
            connection.sendall(f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: 99\r\n\r\n{{".encode())
        wait_until(lambda: b"was closed" in self.route(path)(**listed({})).body, 10)  # an empty list closes nothing

    def test_the_example_in_the_docs(self):
        example = {}
        exec(re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/rl.md").read_text(), re.DOTALL)[1], example)
        self.enterContext(mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo", no_proxy="*"))
        self.load(self.other)
        names = list(TRUE)
        buckets = [{name: TRUE[name] for name in names[first : first + 501]} for first in range(0, len(names), 501)]
        with self.assertRaisesRegex(RuntimeError, "do not fit"):
            example["Server"](self.server.url, self.RANKS - 1, backend="gloo")
        with mock.patch("testkit.trainer.GROUP", "rl"):
            self.trainer().close()  # one that died, and left its group on the server
        example["Server"](self.server.url, self.RANKS, backend="gloo").update(buckets, "3")
        self.assert_true_weights("3")


@nightly_on_cpu("test_from_disk_and_from_a_trainer")
class TestExpertAndDataParallel(Updates, unittest.TestCase):
    FLAGS, GROUPS = ("--ep-size", 2, "--attn-dp-size", 2), ({"routed_dp_rank": 0}, {"routed_dp_rank": 1})

    def test_a_failure_half_way_stops_every_group(self):
        """The unused tensor is large enough to come in a batch of its own."""
        tensors = {name: OTHER[name] for name in TRUE if name.startswith("layers.1.ffn.experts.0.")}
        large = {"mtp.large": OTHER["norm.weight"].new_zeros(1).expand(1 << 26)}
        reply = self.trainer().send(tensors | large, dying_after=len(tensors))
        self.assertEqual((reply.status, b"failed half-way" in reply.body), (400, True))
        self.assertEqual(self.server.request("POST", "/generate", request_for(GOLDEN, routed_dp_rank=1)).status, 503)
        self.server.get("/health")
        self.load(self.other)
        self.assertEqual(self.ask(), self.first)


if __name__ == "__main__":
    unittest.main()
