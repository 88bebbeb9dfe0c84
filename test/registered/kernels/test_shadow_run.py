"""Every kernel of a real forward, beside its reference on the same inputs."""

import dataclasses
import random
import unittest
from unittest import mock

import torch

from sgl_engram.configs.ranks import RankLayout
from sgl_engram.distributed.groups import Group, Parallel
from sgl_engram.model_executor import startup
from sgl_kernel_ext import pdl
from sgl_kernel_ext.ops import CHAIN_NAMES, OP_NAMES, Ops
from sgl_kernel_ext.reference.expert_cache import NOWHERE
from sgl_kernel_ext.shadow import Shadow
from testkit.drafts import DRAFTS
from testkit.fixtures import text_goldens
from testkit.in_process import InProcess
from testkit.real_widths import V4_LAYERS, V4_PRO_LAYERS, real_widths, v4_slice, with_hard_values
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=7, suite="base-a-test-cpu")
register_cuda_ci(est_time=120, stage="base-b", runner_config="1-gpu-small")

NO_HOST_CACHE = {"enable_hierarchical_cache": False}  # a lone rank has nobody to share it with
OTHER_FAMILIES = {"add_rms_norm", "softmax_route", "sort_routes", "plain_experts", "zero_experts"}
OTHER_FAMILIES |= {"rotate_and_store", "paged_attend"}
RUN_OPS = {op for op in OP_NAMES if not op.startswith(("prepare_", "ngram_"))} - OTHER_FAMILIES - {"mask_tokens"}
RUN_OPS -= {"hash_route", "hyper_enter"}  # V4's
RUN_OPS -= {"admit_experts", "copy_experts", "store_experts"}  # the expert cache's
RUN_OPS -= {"attend_patches"}  # only images run it
V4_OPS = {"hash_route", "hyper_enter", "attend", "index_scores", "pool_groups", "store_compressed", "store_index_keys"}
FAITHFUL = {name: getattr(Ops, name) for name in OP_NAMES}


def one_rank(tp_size, ep_size):
    """Without peers its sums are partial and it gathers copies of itself, but its ops have their true shapes."""

    class Alone(Group):
        def all_gather(self, tensor):
            return torch.stack([tensor] * tp_size)

    parallel = Parallel(RankLayout(1, tp_size, ep_size), attention=Alone())
    return mock.patch.object(startup, "init_distributed", return_value=(parallel, 1))


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestKernelsInAForward(unittest.TestCase):
    def assert_passes(self, shadow):
        self.assertEqual(shadow.failures(), [])
        self.assertEqual({op for op, _ in shadow.comparisons} - set(CHAIN_NAMES), RUN_OPS)

    def test_tiny(self):
        shadow = Shadow()
        server = InProcess(wrap_ops=shadow, disable_cuda_graph=True, chunked_prefill_size=257, page_size=8, **DRAFTS)
        server.poison_free_memory()
        goldens = text_goldens()
        for name in ("len1", "len33", "len300", "len700"):
            server.submit(goldens[name].input_ids, 3, temperature=1.0, top_p=0.9)
        server.drain()
        self.assert_passes(shadow)

    def run_real_widths(self, harden=lambda ops: ops, **flags):
        shadow = Shadow()
        flags |= {"disable_cuda_graph": True, "chunked_prefill_size": 3000, **DRAFTS}
        server = real_widths(lambda ops: harden(shadow(ops)), **flags)
        server.poison_free_memory()
        draw = random.Random(0)
        for length, tokens in [(17_001, 9), (130, 3), (1, 2)]:
            server.submit(draw.choices(range(server.config.vocab_size), k=length), tokens, temperature=1.0, top_k=50)
        server.drain()
        self.assert_passes(shadow)

    def test_real_widths_past_the_candidates(self):
        self.run_real_widths()

    def test_real_widths_on_the_portable_kernels(self):
        self.run_real_widths(kernels="portable")

    def test_values_like_the_real_models(self):
        self.run_real_widths(with_hard_values)

    def test_values_like_the_real_models_on_the_portable_kernels(self):
        self.run_real_widths(with_hard_values, kernels="portable")

    def run_one_rank(self, tp_size, ep_size):
        with one_rank(tp_size, ep_size):
            self.run_real_widths(experts=384, tp_size=tp_size, ep_size=ep_size, **NO_HOST_CACHE)

    def test_one_of_four_ranks_that_hold_whole_experts(self):
        self.run_one_rank(4, 4)

    def test_one_of_four_ranks_that_share_every_expert(self):
        self.run_one_rank(4, 1)

    def test_one_of_eight_ranks_that_hold_whole_experts(self):
        self.run_one_rank(8, 8)

    def test_one_of_eight_ranks_that_share_every_expert(self):
        self.run_one_rank(8, 1)


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestKernelsInAV4Forward(unittest.TestCase):
    def run_slice(self, changes, harden=lambda ops: ops, prompts=((9001, 9), (126, 4), (1, 2)), **flags):
        shadow, draw = Shadow(), random.Random(0)
        flags |= {"disable_cuda_graph": True, "chunked_prefill_size": 3000}
        server = v4_slice(changes, lambda ops: harden(shadow(ops)), **flags)
        server.poison_free_memory()
        for length, tokens in prompts:
            server.submit(draw.choices(range(server.config.vocab_size), k=length), tokens, temperature=1.0, top_k=50)
        server.drain()
        self.assertEqual(shadow.failures(), [])
        self.assertLessEqual(V4_OPS, {op for op, _ in shadow.comparisons})

    def test_flash(self):
        self.run_slice(V4_LAYERS, **DRAFTS)

    def test_flash_on_the_portable_kernels(self):
        self.run_slice(V4_LAYERS, kernels="portable", **DRAFTS)

    def test_values_like_the_real_models(self):
        self.run_slice(V4_LAYERS, with_hard_values)

    def test_pro(self):
        self.run_slice(V4_PRO_LAYERS)

    def test_one_of_eight_ranks_of_pro(self):
        with one_rank(8, 8):
            self.run_slice(V4_PRO_LAYERS | {"n_routed_experts": 64}, tp_size=8, ep_size=8, **NO_HOST_CACHE)

    def test_all_43_layers(self):
        if torch.cuda.get_device_properties(0).total_memory < 128 << 30:
            self.skipTest("needs an H200's memory for two copies of the weights")
        self.run_slice({}, prompts=[(2300, 3), (126, 3)])


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestPdl(unittest.TestCase):
    def replies(self, **flags):
        server, draw = real_widths(chunked_prefill_size=1024, max_running_requests=16, **flags), random.Random(0)
        prompts = [draw.choices(range(server.config.vocab_size), k=n) for n in (1500, 300, 70, *range(1, 10))]
        replies = [server.submit(prompt, 4 + 2 * index) for index, prompt in enumerate(prompts)]
        server.drain()
        return [(reply.tokens, reply.logprobs) for reply in replies]

    def test_turning_it_off_changes_no_bit(self):
        without = self.replies(disable_pdl=True)
        self.assertFalse(pdl.enabled)
        self.assertEqual(without, self.replies())


class TestShadowCatchesBugs(unittest.TestCase):
    """Stand-in kernels on the CPU: the references themselves, and then each with one fault."""

    def failing_ops(self, faulty, **flags):
        shadow = Shadow()
        server = InProcess(wrap_ops=lambda _: shadow(Ops(FAITHFUL | faulty)), device="cpu", **flags)
        server.generate(text_goldens()["len300"].input_ids[:70], 1)
        return {failure.split()[0] for failure in shadow.failures()}

    def test_faithful_kernels_pass(self):
        self.assertEqual(self.failing_ops({}), set())

    def test_a_tensor_that_is_given_twice_stays_one(self):
        """As when the expert cache moves experts between its own slots."""
        moves = torch.tensor([[0], [NOWHERE], [2]])
        for kernel, passes in [(Ops.copy_experts, True), (lambda *_: None, False)]:
            shadow, pool = Shadow(), [torch.arange(6).view(3, 2)]
            shadow(Ops({"copy_experts": kernel})).copy_experts(pool, pool, moves)
            self.assertEqual(shadow.failures() == [], passes)

    def test_one_rank_can_be_shadowed_alone(self):
        shadow = Shadow()
        with one_rank(4, 4):
            server = InProcess(wrap_ops=lambda _: shadow(Ops(FAITHFUL)), device="cpu", tp_size=4, ep_size=4, **DRAFTS)
        server.generate(text_goldens()["len300"].input_ids[:60], 4, temperature=1.0, top_k=50)
        self.assertEqual((shadow.failures(), {op for op, _ in shadow.comparisons}), ([], RUN_OPS))

    def test_each_fault_is_pinned_on_its_op(self):
        faulty = {
            "attend": lambda q, sink, rope, rows, recent, window, picked, *_: Ops.attend(
                q, sink, rope, rows, recent, window - 1, picked
            ),
            "linear": lambda x, weight: Ops.linear(x.float(), weight).to(x.dtype),  # skips the input's rounding
            "swiglu": lambda up, limit: Ops.swiglu(up, 1e9),
            "pick_blocks": lambda scores, *rest: Ops.pick_blocks(-scores, *rest),
            "store_compressed": lambda latent, rope, *rest, **_: Ops.store_compressed(latent, rope.roll(1, 0), *rest),
            "store_recent": lambda recent, rows: None,
            "attend_and_project": lambda *args: Ops().attend_and_project(*args),  # without the fault of its links
            "route": lambda x, router, *rest: Ops.route(x, dataclasses.replace(router, bias=0 * router.bias), *rest),
        }
        self.assertEqual(self.failing_ops(faulty), set(faulty))

    def test_a_bias_below_the_error_bounds(self):
        self.assertEqual(self.failing_ops({"experts": lambda *args: Ops.experts(*args) * 0.995}), {"experts"})

    def test_a_fault_in_a_later_ranks_experts(self):
        faulty = {"experts": lambda x, chosen, weights, *rest: Ops.experts(x, chosen, weights.flip(1), *rest)}
        with one_rank(4, 4):
            self.assertEqual(self.failing_ops(faulty, tp_size=4, ep_size=4), {"experts"})


if __name__ == "__main__":
    unittest.main()
