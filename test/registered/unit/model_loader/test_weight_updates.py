"""After an update a server is the one that would have started on the new weights; after a refusal, the one it was."""

import contextlib
import datetime
import json
import random
import shutil
import socket
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from sgl_engram.distributed import receive_buffers, trainer_group
from sgl_engram.model_loader import manifest
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_engram.model_loader.updates import UpdateBroken, UpdateRefused
from sgl_kernel_ext.hopper import expert_layout, linear
from sgl_kernel_ext.ops import Ops
from testkit.drafts import DRAFTS
from testkit.fixtures import TINY_CHECKPOINT, text_goldens
from testkit.in_process import InProcess
from testkit.registry import register_cpu_ci
from testkit.replies import shortened
from testkit.tables import CONFIGS
from testkit.trainer import GROUP, Trainer, checksums, listed, read_tensors, retrained, trainer_of, write_checkpoint
from testkit.transformers_oracle import assert_follows

register_cpu_ci(est_time=55, suite="base-a-test-cpu")

GOLDEN = shortened(text_goldens()["len33"], 3)
TRUE = read_tensors(TINY_CHECKPOINT)
OTHER = retrained(TRUE)
TABLE, EXPERT, STACKED = "layers.1.engram.embed", "layers.3.ffn.experts.7.w3", "layers.2.attn.wkv"


def pick(tensors, *prefixes):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}


def reply(server):
    return server.generate(GOLDEN.input_ids, len(GOLDEN.greedy_ids), prompt_start=0)


def hopper_layouts(_ops):
    """The reference ops read any layout."""
    return Ops({"prepare_fp8": linear.prepare_fp8, "prepare_experts": expert_layout.prepare_experts})


class UpdateCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.root = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))

    def checkpoint(self, tensors):
        return write_checkpoint(tempfile.mkdtemp(dir=self.root), TINY_CHECKPOINT, tensors)

    def start(self, model=TINY_CHECKPOINT, **flags):
        return InProcess(model, **{"device": "cpu", "dtype": "float32", "disable_radix_cache": True} | flags)

    def trainer(self, server):
        return self.enterContext(contextlib.closing(trainer_of(server)))


class TestFromDisk(UpdateCase):
    def test_every_placement_of_the_tables(self):
        for placement, config in CONFIGS.items():
            with self.subTest(placement):
                first = self.checkpoint(OTHER)
                server = self.start(first, engram_config=config)
                self.assertNotEqual(reply(server).tokens, GOLDEN.greedy_ids)
                server.runner.updater.from_disk(str(TINY_CHECKPOINT))
                assert_follows(reply(server), GOLDEN)
                self.assertNotIn(str(first), Path("/proc/self/maps").read_text())

    def test_the_draft_and_the_vision_tower_from_random_weights(self):
        servers = self.start(load_format="dummy", **DRAFTS), self.start(**DRAFTS)
        servers[0].runner.updater.from_disk(str(TINY_CHECKPOINT))
        updated, fresh = (server.generate(GOLDEN.input_ids, 12) for server in servers)
        self.assertEqual(updated, fresh)
        self.assertGreater(max(fresh.steps), 1)
        pixels = torch.randint(256, (84, 84, 3), dtype=torch.uint8)
        self.assertTrue(torch.equal(*(server.runner.model.vision(pixels) for server in servers)))

    def test_bad_checkpoints_change_nothing(self):
        server, last = self.start(), "head.weight"

        def edited(file, change):
            folder = self.checkpoint(OTHER)
            content = json.loads((folder / file).read_text())
            change(content)
            (folder / file).write_text(json.dumps(content))
            return folder

        def swap_two_tokens(tokenizer):
            vocabulary = tokenizer["model"]["vocab"]
            vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]

        cut = self.checkpoint(OTHER)
        with (cut / "model.safetensors").open("r+b") as stream:
            stream.truncate(stream.seek(0, 2) - 1)
        cases = {
            "is not a folder": "owner/model",
            "step-2' is not a folder": "~no-such-user/step-2",
            "cannot read .*config.json": self.root,
            "differs in rope_theta": edited("config.json", lambda config: config["text_config"].update(rope_theta=9)),
            "folds tokens otherwise": edited("tokenizer.json", swap_two_tokens),
            f"{last} is missing": self.checkpoint({name: t for name, t in OTHER.items() if name != last}),
            "stray is not part of the model": self.checkpoint(OTHER | {"stray": torch.zeros(1)}),
            rf"{last} is BF16 \[8, 128\]": self.checkpoint(OTHER | {last: OTHER[last][:8]}),
            "is truncated": cut,
        }
        for pattern, folder in cases.items():
            with self.subTest(pattern), self.assertRaisesRegex(UpdateRefused, pattern):
                server.runner.updater.from_disk(str(folder))
        self.assertIsNone(server.runner.updater.unfit)
        assert_follows(reply(server), GOLDEN)

    def test_a_checkpoint_that_vanishes_half_way(self):
        server, folder, fill = self.start(), self.checkpoint(OTHER), Checkpoint.fill
        updater = server.runner.updater

        def fill_and_delete(checkpoint, parts):
            fill(checkpoint, parts)
            shutil.rmtree(folder)

        with (
            mock.patch.object(Checkpoint, "fill", fill_and_delete),
            self.assertRaisesRegex(UpdateBroken, "cannot read"),
        ):
            updater.from_disk(str(folder))
        self.assertIn("half-way", updater.unfit)
        updater.from_disk(str(TINY_CHECKPOINT))
        self.assertIsNone(updater.unfit)
        assert_follows(reply(server), GOLDEN)


class TestFromATrainer(UpdateCase):
    def test_everything_in_one_call_with_what_is_not_served(self):
        server = self.start(load_format="dummy", language_only=True, engram_config=CONFIGS["shared"])
        with mock.patch.object(manifest, "BATCH_BYTES", 1 << 20):
            self.trainer(server).send(TRUE)
        assert_follows(reply(server), GOLDEN)

    def test_the_names_that_converters_send(self):
        names = {"model.embed_tokens.weight": "embed.weight", "lm_head.weight": "head.weight"}
        in_layer = {
            "hc_attn_fn": "hc_attn_fn",
            "input_layernorm.weight": "attn_norm.weight",
            "post_attention_layernorm.weight": "ffn_norm.weight",
            "self_attn.attn_sink": "attn.attn_sink",
            "mlp.gate.e_score_correction_bias": "ffn.gate.bias",
        }
        for theirs, ours in (("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")):
            in_layer[f"mlp.shared_experts.{theirs}.weight"] = f"ffn.shared_experts.{ours}.weight"
            in_layer[f"mlp.shared_experts.{theirs}.weight_scale_inv"] = f"ffn.shared_experts.{ours}.scale"
        names |= {f"model.layers.3.{theirs}": f"layers.3.{ours}" for theirs, ours in in_layer.items()}
        server = self.start(self.checkpoint(TRUE | {name: OTHER[name] for name in names.values()}))
        self.trainer(server).send({theirs: TRUE[ours] for theirs, ours in names.items()})
        assert_follows(reply(server), GOLDEN)

    def test_any_pieces_in_any_order_in_any_layout(self):
        """Stacks are torn apart, codes leave their scales, and tables and the embedding come as runs of rows."""
        pieces = pick(TRUE, "layers.2.attn.", "layers.3.ffn.", f"{TABLE}.", "embed.")
        first = self.checkpoint(TRUE | {name: OTHER[name] for name in pieces})
        for name in (f"{TABLE}.weight", f"{TABLE}.scale", "embed.weight"):
            whole = pieces.pop(name)
            pieces |= {f"{name}[0:700]": whole[:700], f"{name}[700:{len(whole)}]": whole[700:]}
        pieces["layers.2.attn.q_norm.weight"] = pieces["layers.2.attn.q_norm.weight"].float()
        names = random.Random(0).sample(list(pieces), len(pieces))
        for wrap_ops in (None, hopper_layouts):
            with self.subTest(wrap_ops):
                server, unfit = self.start(first, wrap_ops=wrap_ops), []
                before = reply(server)
                with contextlib.closing(trainer_of(server)) as trainer:
                    for start in range(0, len(names), 7):
                        trainer.send({name: pieces[name] for name in names[start : start + 7]})
                        unfit.append(server.runner.updater.unfit)
                self.assertRegex(unfit[0], "has come without")
                self.assertIsNone(unfit[-1])
                self.assertEqual(reply(server), reply(self.start(wrap_ops=wrap_ops)))
                self.assertNotEqual(before.prompt_logprobs, reply(server).prompt_logprobs)

    def test_each_piece_of_an_update_is_progress(self):
        server, graces = self.start(weight_update_timeout=70, dist_timeout=900), []
        updater, trainer = server.runner.updater, self.trainer(server)
        updater.on_progress = graces.append
        with mock.patch.object(manifest, "BATCH_BYTES", 1):
            trainer.send(pick(OTHER, "head.", "norm."))
        self.assertEqual(graces, [70, 900, 70, *[70, 70] * 2, 900])  # the check, the start, each tensor and each batch
        updater.from_disk(str(TINY_CHECKPOINT))
        self.assertGreater(graces.count(70), len(updater._inventory.specs))

    def test_bad_lists_change_nothing(self):
        server = self.start(engram_config=CONFIGS["file"])
        updater, good = server.runner.updater, pick(OTHER, "head.")
        codes, norm = OTHER[f"{STACKED}.weight"], OTHER["norm.weight"]
        cases = {
            "stray is not part of the model": listed(good | {"stray": norm}),
            r"norm.weight is BF16 \[8\], not BF16 \[128\]": listed(good | {"norm.weight": norm[:8]}),
            "norm.weight is I8": listed(good | {"norm.weight": norm.char()}),
            "norm.weight has a dtype other than": listed(good | {"norm.weight": norm.double()}),
            "wkv.weight is bfloat16, but .* fp8 codes": listed(good | {f"{STACKED}.weight": codes.bfloat16()}),
            "must be sent whole": listed(good | {f"{STACKED}.weight[0:32]": codes[:32]}),
            "not those rows": listed(good | {"norm.weight[120:136]": norm[:16]}),
            "is a table that is read from its file": listed(good | pick(OTHER, f"{TABLE}.")),
            "listed twice": {key: value if key == "group_name" else 2 * value for key, value in listed(good).items()},
            "1 names, 0 dtypes": listed(good) | {"dtypes": []},
            "1 names and 0 checksums": listed(good) | {"checksums": []},
            "impossible shape": listed({"mtp.unused": norm}) | {"shapes": [[-1]]},
            "the limit is 4.00 GiB": listed({"mtp.unused": norm}) | {"shapes": [[2**32]]},
            "no group 'other'": listed(good) | {"group_name": "other"},
        }
        for pattern, fields in cases.items():
            with self.subTest(pattern), contextlib.closing(trainer_of(server)):
                self.assertRaisesRegex(UpdateRefused, pattern, updater.from_group, **fields)
                self.assertRaisesRegex(UpdateRefused, "was closed", updater.from_group, **listed(good))
        assert_follows(reply(server), GOLDEN)
        self.trainer(server).send(good)
        self.assertNotEqual(reply(server).tokens, GOLDEN.greedy_ids)

    def test_scales_that_need_another_layout(self):
        even, uneven = pick(TRUE, f"{STACKED}."), pick(OTHER, f"{STACKED}.")
        uneven[f"{STACKED}.scale"] = scales = uneven[f"{STACKED}.scale"].clone()
        scales.view(torch.uint8)[0, 0] -= 30
        folder, server = self.checkpoint(TRUE | uneven), self.start(wrap_ops=hopper_layouts)
        updater, trainer, before = server.runner.updater, self.trainer(server), reply(server)
        fresh = reply(self.start(folder, wrap_ops=hopper_layouts))
        updater.on_layout_change = changes = mock.Mock()
        steps = [
            (lambda: updater.from_disk(str(folder)), fresh, 1),
            (lambda: trainer.send(uneven), fresh, 1),
            (lambda: trainer.send(even), before, 2),
            (lambda: trainer.send(uneven | pick(TRUE, "layers.2.attn.wq_a.")), fresh, 3),
        ]
        for update, expected, count in steps:
            update()
            self.assertEqual((reply(server), changes.call_count), (expected, count))

    def test_a_trainer_that_dies_half_way(self):
        server, names = self.start(), ("head.", f"{EXPERT}.")
        updater = server.runner.updater
        with mock.patch.object(manifest, "BATCH_BYTES", 1), self.assertRaisesRegex(UpdateBroken, "Contact with"):
            self.trainer(server).send(pick(OTHER, names[0]) | pick(OTHER, names[1]), dying_after=2)
        trainer = self.trainer(server)  # the old group has gone
        for name in names:
            self.assertIn("half-way", updater.unfit)
            trainer.send(pick(TRUE, name))
        self.assertIsNone(updater.unfit)
        assert_follows(reply(server), GOLDEN)

    def test_a_trainer_that_dies_among_tensors_that_are_not_served(self):
        server, sent = self.start(), pick(OTHER, "mtp.0.attn.") | pick(OTHER, "head.")
        with mock.patch.object(manifest, "BATCH_BYTES", 1), self.assertRaisesRegex(UpdateRefused, "Contact with"):
            self.trainer(server).send(sent, dying_after=2)
        self.assertIsNone(server.runner.updater.unfit)
        assert_follows(reply(server), GOLDEN)

    def test_the_broadcasts_of_a_refused_list_are_not_taken_for_the_next(self):
        server, norm = self.start(), TRUE["norm.weight"]
        updater, trainer = server.runner.updater, self.trainer(server)
        trainer.broadcast_unannounced(torch.zeros_like(norm))
        self.assertRaisesRegex(UpdateRefused, "stray", updater.from_group, **listed({"stray": norm}))
        self.assertRaisesRegex(UpdateRefused, "was closed", updater.from_group, **listed({"norm.weight": norm}))
        assert_follows(reply(server), GOLDEN)
        updater.leave_group(GROUP)

    def test_broadcasts_of_another_size(self):
        server, gains = self.start(), "layers.0.hc_attn_scale"
        cases = [(gains, OTHER[gains].bfloat16(), "fewer"), ("norm.weight", OTHER["norm.weight"].float(), "more")]
        for name in (gains, "norm.weight", f"{STACKED}.weight", f"{STACKED}.scale", f"{EXPERT}.weight"):
            raw = OTHER[name].flatten().view(torch.uint8)
            cases += [(name, raw[:-missing], "fewer") for missing in (1, 3, 17) if missing < len(raw)]
        for name, sent, word in cases:
            with (
                self.subTest(name, bytes=sent.nbytes),
                contextlib.closing(trainer_of(server)) as trainer,
                self.assertRaisesRegex(UpdateRefused, f"{word} bytes for {name}"),
            ):
                trainer.send({name: sent}, announced={name: TRUE[name]})
        assert_follows(reply(server), GOLDEN)

    def test_checksums_show_tensors_in_another_order(self):
        server, sent = self.start(), pick(TRUE, "layers.0.attn_norm.", "layers.1.attn_norm.")
        swapped = dict(reversed(sent.items()))
        with (
            contextlib.closing(trainer_of(server)) as trainer,
            self.assertRaisesRegex(UpdateRefused, r"arrived for layers.0.attn_norm.weight has the checksum"),
        ):
            trainer.send(swapped, announced=sent, checksums=checksums(sent))
        with mock.patch.object(receive_buffers, "_SUMMED_AT_ONCE", 100):
            self.trainer(server).send(swapped, checksums=checksums(swapped))
        assert_follows(reply(server), GOLDEN)

    def test_expert_codes_may_end_in_any_byte(self):
        trainer, expert = self.trainer(self.start()), pick(TRUE, f"{EXPERT}.")
        codes = expert[f"{EXPERT}.weight"] = expert[f"{EXPERT}.weight"].clone()
        for last in range(256):
            codes.view(torch.uint8)[-1, -1] = last
            trainer.send(expert)

    def test_a_slow_but_steady_trainer(self):
        server, norms = self.start(), {name: TRUE[name] for name in TRUE if name.endswith("attn_norm.weight")}
        trainer = self.trainer(server)
        server.runner.updater._groups[GROUP]._timeout = datetime.timedelta(seconds=2)
        trainer.send(norms, pause=3 / len(norms))

    def test_a_trainer_that_sends_nothing(self):
        server = self.start()
        updater, _ = server.runner.updater, self.trainer(server)
        with self.assertRaisesRegex(UpdateRefused, "already"):
            updater.join_group(GROUP, "127.0.0.1", 1, 1, 2, "gloo")
        updater._groups[GROUP]._timeout = datetime.timedelta(seconds=0.2)
        for pattern in ("failed while receiving", "was closed"):
            with self.assertRaisesRegex(UpdateRefused, pattern):
                updater.from_group(**listed(pick(OTHER, "head.")))
        self.assertIsNone(updater.unfit)

    def test_groups_that_cannot_be_made(self):
        updater = self.start(weight_update_timeout=1).runner.updater
        with socket.create_server(("127.0.0.1", 0)) as mute:
            place = mute.getsockname()
            cases = {
                "failed while meeting": (*place, 1, 2, "gloo"),
                "is not a port": ("127.0.0.1", 65536, 1, 2, "gloo"),
                "Rank 0 is the trainer": (*place, 0, 2, "gloo"),
                "do not fit": (*place, 2, 2, "gloo"),
                "needs a server on a GPU": (*place, 1, 2, "nccl"),
                "must be nccl or gloo": (*place, 1, 2, "mpi"),
            }
            for pattern, fields in cases.items():
                with self.subTest(pattern), self.assertRaisesRegex(UpdateRefused, pattern):
                    updater.join_group(GROUP, *fields)


class TestRequiredChecksums(UpdateCase):
    LOG, HEAD = "sgl_engram.model_loader.updates", pick(OTHER, "head.")

    def trainer_as_over_nccl(self, server):
        """Gloo carries the tensors, under NCCL's rule. Returns the trainer, and what the server logs as it joins."""
        rule = trainer_group._blind_spot("nccl", only_server=True)
        with mock.patch.object(trainer_group, "_blind_spot", return_value=rule), self.assertLogs(self.LOG) as logs:
            trainer = self.trainer(server)
        (line,) = logs.output
        return trainer, line

    def test_over_nccl_an_update_without_them_is_refused(self):
        server = self.start()
        updater, (trainer, logged) = server.runner.updater, self.trainer_as_over_nccl(server)
        self.assertRegex(logged, "WARNING.* will be refused, since NCCL .* --allow-unchecked-weight-updates")
        for fields in ({}, {"checksums": None}):
            trainer.broadcast_unannounced(self.HEAD["head.weight"])
            with self.assertRaisesRegex(UpdateRefused, "needs `checksums`.* --allow-unchecked") as refused:
                updater.from_group(**listed(self.HEAD), **fields)
            with self.assertRaisesRegex(UpdateRefused, "was closed"):
                updater.from_group(**listed(self.HEAD), checksums=checksums(self.HEAD))
            trainer.close()
            trainer, _ = self.trainer_as_over_nccl(server)
        assert_follows(reply(server), GOLDEN)

        formula = str(refused.exception).split("`")[3]
        trainer.send(self.HEAD, checksums=[eval(formula, {"torch": torch, "t": t}) for t in self.HEAD.values()])
        self.assertNotEqual(reply(server).tokens, GOLDEN.greedy_ids)

    def test_the_flag_accepts_it_and_still_compares_those_that_are_listed(self):
        server = self.start(allow_unchecked_weight_updates=True)
        trainer, logged = self.trainer_as_over_nccl(server)
        self.assertIn("can serve wrong weights", logged)
        trainer.send(self.HEAD)
        self.assertNotEqual(reply(server).tokens, GOLDEN.greedy_ids)
        self.assertRaisesRegex(UpdateRefused, "has the checksum", trainer.send, self.HEAD, checksums=[0])

    def test_a_gloo_group_of_one_server_needs_none(self):
        server = self.start()
        with self.assertNoLogs(self.LOG, "WARNING"):
            self.trainer(server).send(self.HEAD)

    def test_no_server_of_a_shared_gloo_group_takes_codes_that_lack_a_byte(self):
        """Gloo's rank 1 passes its whole buffer on to rank 3, so only rank 2 could see that a byte is missing."""
        updaters = [self.start().runner.updater for _ in range(3)]
        pool, identity = self.enterContext(ThreadPoolExecutor(3)), updaters[0].identity
        whole, codes = pick(OTHER, f"{EXPERT}."), f"{EXPERT}.weight"
        whole[codes] = whole.pop(codes)  # last, so that no server leaves the group before the others have it all
        short = whole | {codes: whole[codes].flatten()[:-1]}

        def join(rank_offset, **place):
            list(pool.map(lambda at: updaters[at].join_group(rank_offset=rank_offset + at, **place), range(3)))

        def update(**fields):
            calls = [pool.submit(updater.from_group, **fields) for updater in updaters]
            return [str(call.exception()) for call in calls]

        with contextlib.closing(Trainer(join, update, ranks=3)) as trainer:
            for tensor in short.values():
                trainer.broadcast_unannounced(tensor.view(torch.uint8))
            for outcome in update(**listed(whole)):
                self.assertIn("needs `checksums`, since another server", outcome)
        with contextlib.closing(Trainer(join, update, ranks=3)) as trainer:
            for outcome in trainer.send(short, announced=whole, checksums=checksums(short)):
                self.assertRegex(outcome, "has the checksum|fewer bytes")
        self.assertEqual({updater.identity for updater in updaters}, {identity})
        with contextlib.closing(Trainer(join, update, ranks=3)) as trainer:
            self.assertEqual(trainer.send(whole, checksums=checksums(whole)), ["None"] * 3)
        self.assertNotIn(identity, {updater.identity for updater in updaters})


if __name__ == "__main__":
    unittest.main()
