"""The references of paged attention and unquantised experts, against formulas applied one row at a time."""

import unittest

import testkit.kernels  # noqa: F401

import torch
from torch.nn.functional import silu

from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.rows import Rows
from testkit.op_cases import ON_GPU, padding, randn
from testkit.op_checks import check_mask_tokens, check_paged_attend, check_rotate_and_store, check_sort_routes, shadowed
from testkit.paged_cases import TOY, TOY_LATENT, attention_case, store_case
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=3, suite="base-a-test-cpu")


def record_at(paged, slot, position):
    page, offset = divmod(position, paged.pool.shape[1])
    return paged.pool[paged.page_table[slot, page], offset]


def turned(x, turns, interleaved):
    """One head, by complex multiplication."""
    x, pairs = x.clone(), len(turns)
    tail = x[-2 * pairs :]
    real, imaginary = (tail[::2], tail[1::2]) if interleaved else (tail[:pairs], tail[pairs:])
    product = torch.complex(real, imaginary) * torch.view_as_complex(turns)
    real[:], imaginary[:] = product.real, product.imag
    return x


class TestPlainReferences(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def test_attention(self):
        for heads in (TOY, TOY_LATENT):
            for spans in ([(0, 1), (37, 1), (8, 1)], [(3, 5), (20, 5), (0, 1), (9, 262)]):
                q, rows, paged, _, value_dim, scale, _ = case = attention_case(heads, spans, 8, torch.float32)
                actual = Ops.paged_attend(*case)
                for row in {0, 255 % len(q), 256 % len(q), *range(len(q))[-12:]}:
                    slot, position = int(rows.slots[row]), int(rows.positions[row])
                    records = torch.stack([record_at(paged, slot, p) for p in range(position + 1)])
                    for head in range(heads.heads):
                        own = records.chunk(heads.kv_heads, 1)[head * heads.kv_heads // heads.heads]
                        keys, values = (own, own[:, :value_dim]) if heads.latent_dim else own.chunk(2, 1)
                        expected = (scale * keys @ q[row, head]).softmax(0) @ values
                        torch.testing.assert_close(actual[row, head], expected)

    def test_rotation_and_store(self):
        for heads, interleaved in [(TOY, False), (TOY, True), (TOY_LATENT, False), (TOY_LATENT, True)]:
            q, k, v, rope, _, rows, paged = case = store_case(heads, interleaved, torch.float32)
            old = paged.pool.clone()
            actual = Ops.rotate_and_store(*case)
            for row, (position, slot, *_, write_from) in enumerate(rows.table.T.tolist()):
                queries, keys = ([turned(head, rope[position], interleaved) for head in x[row]] for x in (q, k))
                torch.testing.assert_close(actual[row], torch.stack(queries))
                if position >= write_from:
                    parts = keys if v is None else [part for pair in zip(keys, v[row], strict=True) for part in pair]
                    torch.testing.assert_close(record_at(paged, slot, position), torch.cat(parts))
            self.assertEqual(int((paged.pool != old).any(2).sum()), 6 + 3)

    def test_experts(self):
        for rows in (1, 70):
            x, gate, bias, up, down = (
                randn(*shape, scale=0.5, dtype=torch.float32)
                for shape in [(rows, 16), (5, 16), (5,), (3, 16, 16), (3, 16, 8)]
            )
            chosen, weights = Ops.softmax_route(x, gate, bias, 3, 2.5, padding(rows))
            routed = Ops.plain_experts(x, Ops.sort_routes(chosen, 3), weights, up, down)
            actual = Ops.sum_experts(routed, chosen, range(3), Ops.zero_experts(x, chosen, weights, 3))
            for row, result in zip(x, actual, strict=True):
                scores = (gate @ row).softmax(0)
                outputs = [down[e] @ (silu(up[e, :8] @ row) * (up[e, 8:] @ row)) for e in range(3)] + [row, row]
                expected = sum(2.5 * scores[e] * outputs[e] for e in (scores + bias).argsort()[2:])
                torch.testing.assert_close(result, expected)


@unittest.skipIf(ON_GPU, "the faulty ops are made of references, which cannot be captured")
class TestShadowCatchesBugs(unittest.TestCase):
    def test_each_fault_is_seen(self):
        def stores_everything(*args):
            *inputs, rows, paged = args
            return Ops.rotate_and_store(*inputs, Rows(torch.cat([rows.table[:5], 0 * rows.table[5:]])), paged)

        def misses_itself(q, rows, *rest):
            return Ops.paged_attend(q, Rows(torch.cat([rows.table[:1] - 1, rows.table[1:]])), *rest)

        def ignores_bias(x, gate, bias, *rest):
            return Ops.softmax_route(x, gate, 0 * bias, *rest)

        def routes_padding(*args):
            return Ops.softmax_route(*args[:-1], padding(9))

        torch.manual_seed(0)
        routing = randn(9, 8), randn(6, 8), randn(6, dtype=torch.float32), 2, 1.0, padding(9, every=3)
        for check, *args in [
            (check_rotate_and_store, stores_everything, TOY, False),
            (check_paged_attend, misses_itself, TOY, [(90, 2)], 8),
            (check_sort_routes, lambda chosen, experts: Ops.sort_routes(chosen.abs(), experts), 9, 2, 4),
            (check_mask_tokens, lambda logits, rows, masks: Ops.mask_tokens(logits, rows - 1, masks), 2, [1], 40),
            (shadowed, "softmax_route", ignores_bias, *routing),
            (shadowed, "softmax_route", routes_padding, *routing),
        ]:
            with self.subTest(check.__name__), self.assertRaisesRegex(AssertionError, "mismatches"):
                check(*args)


if __name__ == "__main__":
    unittest.main()
