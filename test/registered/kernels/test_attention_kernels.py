"""The attention kernels against the reference, on caches whose unseen memory is poisoned."""

import itertools
import unittest
from dataclasses import dataclass, replace
from unittest import mock

from testkit.kernels import DEVICE, assert_as_exact_as_reference, relative_error

import torch
import triton
import triton.language as tl

from sgl_kernel_ext.formats import Q4C, Q8, MixedFormat, RecordFormat
from sgl_kernel_ext.hopper import attention as hopper
from sgl_kernel_ext.hopper import linear
from sgl_kernel_ext.hopper.device import multiprocessors
from sgl_kernel_ext.ops import Ops, Shapes
from sgl_kernel_ext.portable import attention as portable
from sgl_kernel_ext.portable.launch import pdl_launch, pdl_wait
from sgl_kernel_ext.reference import attention as reference
from sgl_kernel_ext.reference.norm import head_norm
from sgl_kernel_ext.rows import Paged, Recent, Rows
from sgl_kernel_ext.table import PORTABLE, hopper_kernels
from testkit.op_cases import ON_HOPPER, fp8_weight, replayed
from testkit.registry import register_cpu_ci, register_cuda_ci

register_cpu_ci(est_time=10, suite="base-a-test-cpu")
register_cuda_ci(est_time=60, stage="base-b", runner_config="1-gpu-small")


@dataclass(frozen=True)
class Layer:
    heads: int = 64
    width: int = 512
    rope: int = 64
    window: int = 128
    ring: int = 204
    top_k: int | None = 512  # None for every visible entry
    ratio: int = 2
    per_page: int = 32
    sharpness: float = 1.0  # the logits' spread, for values of size 1
    size: float = 1.0  # of the values
    same_sign: bool = False  # of all queries and values
    form: RecordFormat = Q8  # of the window
    q_eps: float | None = None

    @property
    def entry_form(self):
        return Q4C if self.form == Q8 else self.form


TINY = Layer(heads=8, width=128, rope=32, window=32, ring=32, top_k=16, per_page=2)
ODD = Layer(heads=6, width=96, rope=16, window=40, ring=47, top_k=36, ratio=1, per_page=3, sharpness=4.0)
REAL = Layer()
V4 = Layer(ratio=4, form=MixedFormat(kept=64), q_eps=1e-6)
TINY_V4 = replace(TINY, rope=64, form=V4.form, q_eps=V4.q_eps)
V4_UNPICKED = replace(V4, top_k=None, ratio=128, per_page=2)
# Like the published model's extremes: logits near 100 from varied signs or from one, and outputs of several hundred.
EXTREMES = [{"sharpness": 40.0}, {"sharpness": 0.07, "size": 150.0, "same_sign": True}]

# A sequence's first position, its rows and its floor.
SHORT = [(0, 3, 0), (70, 2, 0), (200, 2, 190)]
MIXED = [(0, 140, 0), (1500, 150, 0), (1100, 6, 1090), (63, 1, 0), (700, 1, 0)]


def decoding(count):
    return [((1300 + 617 * i) % 1500, 1, 0) for i in range(count)]


def make_rows(sequences):
    fields = [
        (first + i, len(sequences) - slot, i, count - 1 - i, floor, 0)
        for slot, (first, count, floor) in enumerate(sequences)
        for i in range(count)
    ]
    table = torch.tensor([fields[0], *fields], dtype=torch.int32, device=DEVICE).T.contiguous()
    return Rows(table)[1:]  # as in a trimmed layer, the fields are strided and barely aligned


def make_records(block_format, count, layer):
    """Neighbouring blocks differ in scale, some so far that their codes are subnormal."""
    scales = layer.size * 2 ** torch.randint(-3, 2, (count, layer.width // 16), device=DEVICE).float()
    scales[:, 1] *= 2.0**-9
    values = torch.randn(count, layer.width, device=DEVICE) * scales.repeat_interleave(16, 1)
    return block_format.pack((values.abs() if layer.same_sign else values).bfloat16())


def poisoned(*shape):
    return torch.full(shape, 0xFF, dtype=torch.uint8, device=DEVICE)


def make_recent(layer, sequences, rows):
    ring = poisoned(len(sequences) + 1, layer.ring, layer.form.record_bytes(layer.width))
    for slot, (first, _, floor) in enumerate(sequences):
        positions = torch.arange(max(floor, first - layer.window + 1), first, device=DEVICE)
        ring[len(sequences) - slot, positions % layer.ring] = make_records(layer.form, len(positions), layer)
    return Recent(make_records(layer.form, len(rows), layer), ring)


def make_picked(layer, slots, rows):
    visible = (rows.positions + 1) // layer.ratio
    top_k = layer.top_k or int(visible.max())
    pages = max(int(visible.max()), top_k) // layer.per_page + 1
    table = torch.randperm(slots * pages, dtype=torch.int32, device=DEVICE).view(slots, pages)
    paged = Paged(
        poisoned(slots * pages, layer.per_page, layer.entry_form.record_bytes(layer.width)), table, layer.ratio
    )
    entries = torch.arange(pages * layer.per_page, device=DEVICE)
    scores = torch.rand(len(rows), len(entries), device=DEVICE) + (entries < visible[:, None])
    picks = scores.topk(top_k).indices.sort().values
    picks = picks.where(picks < visible[:, None], -1).int()
    used = torch.zeros(paged.pool.shape[:2], dtype=torch.bool, device=DEVICE)
    used[paged.locate(rows.slots[:, None].expand_as(picks)[picks >= 0], picks[picks >= 0])] = True
    paged.pool[used] = make_records(layer.entry_form, int(used.sum()), layer)
    return reference.Picked(paged, picks if layer.top_k else None, layer.entry_form)


def avoid_ties(q):
    """Replace heads whose mean square is so near a rounding boundary that the order of summation decides it."""
    mean = q.square().double().mean(-1)
    near = (mean * (1 - 1e-5)).bfloat16() != (mean * (1 + 1e-5)).bfloat16()
    q[near] = q[~near][0]


def make_inputs(layer, sequences):
    torch.manual_seed(len(sequences))
    rows = make_rows(sequences)
    q = layer.sharpness * torch.randn(len(rows), layer.heads + 1, layer.width, device=DEVICE)
    q = (q.abs() if layer.same_sign else q).bfloat16()[:, 1:]
    if layer.q_eps is not None:
        avoid_ties(q)
    sink = 3 * torch.randn(layer.heads, device=DEVICE)
    angles = 7 * torch.rand(int(rows.positions.max()) + 1, layer.rope // 2, device=DEVICE)
    rope = torch.stack([angles.cos(), angles.sin()], -1)
    picked = make_picked(layer, len(sequences) + 1, rows) if layer.top_k != 0 else None
    return q, sink, rope, rows, make_recent(layer, sequences, rows), layer.window, picked, layer.form, layer.q_eps


def picked_by(picked, part):
    return picked if picked is None or picked.picks is None else replace(picked, picks=picked.picks[part])


def first_rows(inputs, count):
    q, sink, rope, rows, recent, window, picked, *others = inputs
    recent, picked = replace(recent, fresh=recent.fresh[:count]), picked_by(picked, slice(count))
    return q[:count], sink, rope, rows[:count], recent, window, picked, *others


def decoded_alone(inputs, row):
    """One row as a step of its own, with its window in a ring of another size, and its picks in pages of one entry."""
    q, sink, rope, rows, recent, window, picked, *others = inputs
    own, position = slice(row, row + 1), int(rows.positions[row])
    ring = poisoned(1, window + 3, recent.ring.shape[2])
    places = torch.arange(position - window + 1, position, device=DEVICE) % ring.shape[1]
    ring[0, places] = recent.look_back(rows, window, own)[0, :-1]
    if picked:
        paged = picked.entries
        pool = paged.pool[paged.page_table[rows.slots[row]]].flatten(0, 1)[:, None]
        table = torch.arange(len(pool), dtype=torch.int32, device=DEVICE)[None]
        picked = replace(picked_by(picked, own), entries=Paged(pool, table, paged.ratio))
    alone = Rows(rows.table[:, own].clone())
    alone.table[1:4] = 0
    return q[own], sink, rope, alone, Recent(recent.fresh[own], ring), window, picked, *others


def same_bits(a, b):
    return torch.equal(a.view(torch.int16), b.view(torch.int16))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["to", "source"])
def copy_late(to, source, count, PDL: tl.constexpr):
    """Lets the next kernel start, and writes only a while later."""
    pdl_wait(PDL)
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(source + index, index < count)
    for _ in range(3000):
        values = tl.minimum(values, tl.load(source + index, index < count, volatile=True))
    tl.store(to + index, values, index < count)


def shapes_of(layer):
    sizes = dict.fromkeys(Shapes.__dataclass_fields__, 0)
    sizes.update(heads=layer.heads, head_dim=layer.width, rope_dim=layer.rope, window=layer.window)
    sizes.update(window_format=layer.form, entry_format=layer.entry_form, query_norm=layer.q_eps is not None)
    sizes.update(unpicked_ratio=layer.ratio if layer.top_k is None else 0)
    return Shapes(**sizes | {"index_topk": layer.top_k or 512, "page_size": layer.per_page * layer.ratio})


class AttentionCase(unittest.TestCase):
    def kernel(self, layer):
        raise NotImplementedError

    def assert_right(self, actual, q, *others, op=reference.attend):
        *others, q_eps = others
        normalised = q if q_eps is None else head_norm(q, q_eps)  # its roundings are the model's
        rounded, exact = op(q, *others, q_eps), op(normalised.float(), *others)
        assert_as_exact_as_reference(actual, rounded, exact)
        # The whole's error would hide one head that misses an entry.
        sizes = exact.norm(dim=-1).clamp_min(1e-15)  # a sink can outweigh every entry
        errors, rounding = ((result.float() - exact).norm(dim=-1) / sizes for result in (actual, rounded))
        self.assertLess((errors - rounding).max().item(), 2**-8)
        self.assertLess(abs(((actual.float() - rounded.float()) * exact).sum() / exact.square().sum()), 5e-4)  # bias
        # Weights are rounded relative to the running maximum, where the reference has the final one.
        self.assertLess(relative_error(actual, rounded), 1.25 * relative_error(rounded, exact))

    def check(self, layer, sequences):
        with self.subTest(layer=layer, sequences=len(sequences)):
            inputs = make_inputs(layer, sequences)
            self.assert_right(self.kernel(layer)(*inputs), *inputs)

    def check_rows_alone(self, layer, sequences, counts=()):
        """Rows get the same bits in a mixed step, in its first `counts` rows, and decoded alone."""
        inputs, kernel = make_inputs(layer, sequences), self.kernel(layer)
        together = kernel(*inputs)
        for count in counts:
            self.assertTrue(same_bits(kernel(*first_rows(inputs, count)), together[:count]), (layer, count))
        for row in range(len(together) - 1, -1, -(len(together) // 12 + 1)):
            self.assertTrue(same_bits(kernel(*decoded_alone(inputs, row))[0], together[row]), (layer, row))

    def check_blocks(self, kernel, layer, count=1):
        # A block's first row sees one more position of the ring than a causal row does.
        wider = replace(layer, window=layer.window + 1, top_k=0)
        inputs = make_inputs(wider, [(0, 5, 0), (7, 5, 0), (300, 5, 0)] * count)
        inputs = (*inputs[:5], layer.window, 5, *inputs[7:])
        self.assert_right(kernel(*inputs), *inputs, op=reference.attend_block)

    def check_padding(self, layer, sequences):
        """A padding row full of NaN changes no other row."""
        q, sink, rope, rows, recent, *others = inputs = make_inputs(layer, [(0, 1, 0), *sequences])
        clean = self.kernel(layer)(*inputs)
        q[0], recent.fresh[0] = torch.nan, 0xFF
        self.assertTrue(torch.equal(self.kernel(layer)(q, sink, rope, rows, recent, *others)[1:], clean[1:]))

    def check_replay(self, layer, sequences):
        """A graph sees new inputs, also where a kernel that it overlaps has only just written them."""
        q, *others = make_inputs(layer, sequences)
        kernel = self.kernel(layer)
        kernel(kernel(q, *others), *others)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            first = kernel(q, *others)
            second = kernel(first, *others)
        q.normal_()
        graph.replay()
        self.assert_right(first, q, *others)
        self.assert_right(second, first, *others)


class TestPortable(AttentionCase):
    def kernel(self, layer):
        return portable.attend

    def test_small_shapes(self):
        for layer in (TINY, ODD, replace(TINY, top_k=0), TINY_V4, replace(TINY_V4, top_k=None, ratio=4)):
            self.check(layer, SHORT)

    def test_blocks(self):
        for layer in (TINY, ODD, REAL, V4) if DEVICE == "cuda" else (TINY, ODD, TINY_V4):
            self.check_blocks(portable.attend_block, layer)

    def test_a_row_gets_the_same_bits_alone(self):
        for layer in (TINY, REAL, replace(REAL, heads=8), V4, V4_UNPICKED) * (DEVICE == "cuda"):
            self.check_rows_alone(layer, MIXED, (1, 16, 17))
        self.check_rows_alone(TINY, [(70, 3, 0)], [1])

    def test_projecting_at_once_changes_no_bit(self):
        cases = [(TINY, SHORT, 32), (ODD, SHORT, 32), (TINY_V4, SHORT, 128)]
        cases += [(REAL, sequences, 32) for sequences in (SHORT, decoding(12), MIXED)] * (DEVICE == "cuda")
        for (layer, sequences, block), round_input in itertools.product(cases, (True, False)):
            with self.subTest(layer=layer, sequences=len(sequences), round_input=round_input):
                down = replace(fp8_weight(128, layer.heads * layer.width // 2), input_block=block)
                inputs, projection = make_inputs(layer, sequences), (2, down, fp8_weight(96, 128), round_input)
                inputs = (*inputs[:7], reference.HeadProjection(*projection), *inputs[7:])
                self.assertTrue(
                    same_bits(portable.attend_and_project(*inputs), Ops(PORTABLE).attend_and_project(*inputs))
                )

    @unittest.skipUnless(DEVICE == "cuda", "needs a GPU")
    def test_long_sequences(self):
        for layer in (TINY, ODD, REAL, V4, V4_UNPICKED, *(replace(REAL, **changes) for changes in EXTREMES)):
            self.check(layer, MIXED)

    @unittest.skipUnless(DEVICE == "cuda", "needs a GPU")
    def test_padding_and_replay(self):
        self.check_padding(TINY, SHORT)
        self.check_replay(TINY, SHORT)


@unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
class TestHopper(AttentionCase):
    real, extremes = REAL, EXTREMES

    def kernel(self, layer):
        return hopper_kernels(shapes_of(layer))["attend"]

    def test_every_way_to_share_out_rows(self):
        for count in (1, 3, 8, 14, 24, 32, 64, 100):
            self.check(self.real, decoding(count))
            self.check(replace(self.real, top_k=0), decoding(count))

    def test_a_row_gets_the_same_bits_on_either_side_of_every_change_of_plan(self):
        sequences, sms = [*decoding(40), (1300, 6, 0), *MIXED], multiprocessors(torch.device(DEVICE))
        for heads, changes in itertools.product(
            (128, 64, 32, 16, 8), ({"sharpness": 3.0}, {"top_k": 0}, *self.extremes)
        ):
            layer = replace(self.real, heads=heads, **changes)
            plans = [hopper._plan(count, heads, layer.window, layer.top_k, sms, layer.form) for count in range(1, 340)]
            ends = [count for count, pair in enumerate(itertools.pairwise(plans), 1) if len(set(pair)) > 1]
            self.assertGreater(len(ends), 1)
            self.check_rows_alone(layer, sequences, [sms, sms + 1, *ends, *(end + 1 for end in ends)])

    def check_every_plan(self, layer, sequences):
        kernels, inputs = hopper._Kernel, make_inputs(layer, sequences)
        plans = [(kernels.STREAM, 64, 1), (kernels.STREAM, 64, 2), (kernels.NARROW, 8), (kernels.NARROW, 16)]
        expected = hopper.attend(*inputs)
        for plan in [*plans, *((kernels.SPLIT, *split) for split in hopper._SPLITS[layer.form])]:
            with mock.patch.object(hopper, "_plan", return_value=hopper._Plan(*plan)):
                self.assertTrue(same_bits(hopper.attend(*inputs), expected), plan)

    def test_every_plan_gives_the_same_bits(self):
        """On so few rows, this is also quick under racecheck."""
        self.check_every_plan(replace(self.real, **self.extremes[0]), [(1300, 2, 0), (330, 1, 0)])

    def test_blocks(self):
        for heads, count in itertools.product((64, 8), (1, 3, 20)):
            self.check_blocks(hopper.attend_block, replace(self.real, heads=heads), count)

    def test_layers(self):
        for changes in (
            {},
            {"top_k": 0},
            {"heads": 16, "ratio": 1, "per_page": 256},
            {"heads": 8, "ring": 128, "per_page": 1},
            {"sharpness": 3.0},
            {"heads": 22, "sharpness": 8.0},
            {"heads": 128},
            {"heads": 72, "top_k": 100},
            {"window": 133, "sharpness": 8.0},
            {"window": 20, "top_k": 0},
            *self.extremes,
        ):
            for sequences in (SHORT, MIXED):
                self.check(replace(self.real, **changes), sequences)

    def test_padding_and_replay(self):
        for sequences in (SHORT, decoding(60), MIXED):
            self.check_padding(self.real, sequences)
            self.check_replay(self.real, sequences)

    def test_blocks_that_stream_many_short_rows(self):
        """A block locates and fetches rows ahead of its sums, in buffers that it reuses every third row."""
        count = 5 * multiprocessors(torch.device(DEVICE)) // 2
        for changes in ({"window": 20, "top_k": 0}, {"window": 64, "heads": 22}, {"top_k": 0}):
            self.check(replace(self.real, **changes), [(0, count, 0), *decoding(9), (0, count, 0)])

    def test_few_heads_of_many_rows(self):
        for heads in (16, 8):
            layer, sequences = replace(self.real, heads=heads), [*MIXED, (2000, 200, 0)]
            self.check(layer, sequences)
            self.check_padding(layer, sequences)
            self.check_replay(layer, sequences)

    def test_layers_on_the_kernel_for_few_heads(self):
        with mock.patch.object(hopper, "_plan", return_value=hopper._Plan(hopper._Kernel.NARROW, 16)):
            for changes in (
                {"heads": 16, "ratio": 1, "per_page": 256, "sharpness": 3.0},
                {"heads": 5, "ring": 128, "per_page": 1, "top_k": 100},
                {"heads": 22, "window": 133, "sharpness": 8.0},
                {"heads": 8, "window": 20, "top_k": 0},
            ):
                self.check(replace(self.real, **changes), MIXED)

    def test_projecting_at_once_changes_no_bit(self):
        links = Ops({"attend": hopper.attend, "linear": linear.linear, "grouped_linear": linear.grouped_linear})
        cases = [(8, sequences) for sequences in (SHORT, decoding(100), [(900, 129, 0)], MIXED, [(0, 1100, 0)])]
        for groups, sequences in [*cases, (2, [(0, 2100, 0)]), (1, [(700, 4100, 0)])]:
            shapes = [(1024 * groups, 4096), (5120, 1024 * groups)]
            down, up = (linear.prepare_fp8(fp8_weight(*shape)) for shape in shapes)
            inputs = make_inputs(replace(self.real, heads=8 * groups), sequences)
            for round_input in (True, False):
                with self.subTest(rows=len(inputs[0]), round_input=round_input):
                    projection = reference.HeadProjection(groups, down, up, round_input)
                    fused = replayed(hopper.attend_and_project, *inputs[:7], projection, *inputs[7:])
                    self.assertTrue(torch.equal(fused, links.attend_and_project(*inputs[:7], projection, *inputs[7:])))

    def test_indices_that_are_still_being_written(self):
        for count in (2, 60):
            inputs = make_inputs(self.real, decoding(count))
            rows, picked, kernel = inputs[3], inputs[6], self.kernel(self.real)
            expected = kernel(*inputs)
            for indices in (picked.picks, picked.entries.page_table, *(rows.table[field] for field in (0, 1, 2, 4))):
                right = indices.clone()
                indices.random_(-(2**31), 2**31 - 1)
                copy_late[(triton.cdiv(right.numel(), 1024),)](indices, right, right.numel(), **pdl_launch())
                self.assertTrue(torch.equal(kernel(*inputs), expected))


class TestHopperV4(TestHopper):
    # Queries are normalised, so only the values can make the logits large.
    real, extremes = replace(V4, ratio=2), [{"size": 40.0}, {"size": 10.0, "same_sign": True, "sharpness": 1e-3}]
    # With the rows' first and last entries on either side of a segment's end.
    long = [
        (replace(V4, top_k=1024, heads=128, size=8.0), [(2047, 8, 0), (9000, 2, 0), (2, 2, 0)]),
        (replace(V4_UNPICKED, size=8.0), [(65_662, 3, 0), (200_000, 1, 0), (126, 3, 0), (4000, 1, 0)]),
        (replace(V4_UNPICKED, per_page=1, heads=8), [(131_199, 2, 0), (0, 1, 0)]),
    ]

    def test_every_plan_gives_the_same_bits_over_several_segments(self):
        for layer, sequences in self.long:
            self.check(layer, sequences)
            self.check_every_plan(layer, sequences)

    def test_many_rows_of_several_segments(self):
        for layer, sequences in self.long:
            many = [*sequences, (513 * layer.ratio - 200, 400, 0), (1030 * layer.ratio, 300, 0), *decoding(5)]
            self.check(layer, many)
            self.check_rows_alone(layer, many, (1, 2, 4, 8, 30, 60, 133))


if __name__ == "__main__":
    unittest.main()
