"""The parts of a GEMM that unpacks FP8 or FP4 weights in registers, straight from the checkpoint's layout.

Weights are the MMA's first operand, and four threads share each of their rows. A thread unpacks 16 adjacent bytes of
every 64, which are not the inputs that the MMA expects of it. A sum does not mind, if the other operand is in the same
order: so inputs are *staged* in `mma_order`, padded with zeros to whole steps, by the kernel that rounds them.

K is never split, and the tensor cores add it in that order under every tiling.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sgl_kernel_ext.portable.formats import dot_bf16, round_q8, to_bf16
from sgl_kernel_ext.portable.launch import chip
from sgl_kernel_ext.portable.unpack import SHRINK, after_wgmma, as_loaded, e8m0_factors, load_words, unpack

_BARRIER_BYTES = 1024
_MASKED_ROWS = tl.constexpr(64)  # in larger tiles, masks cost more than the loads that they save


class Tiling(NamedTuple):
    OUTPUTS: int
    ROWS: int
    DEPTH: int  # at least 64 bytes of codes
    num_warps: int
    num_stages: int

    def fitted(self, bits: int) -> "Tiling":
        """To this chip, for weights of so many bits."""
        if chip().major == 10:  # fewer rows would get another kind of MMA, and it stages unpacked weights
            return self._replace(ROWS=max(self.ROWS, 16))._within(bits, 4 * self.OUTPUTS * self.DEPTH)
        return self._within(bits, 0)

    def _within(self, bits: int, reserved: int) -> "Tiling":
        weights, inputs = self.OUTPUTS * (self.DEPTH * bits // 8 + max(self.DEPTH // 32, 4)), 2 * self.ROWS * self.DEPTH
        # Operands that go through registers need one buffer fewer than there are stages.
        spared = {9: weights, 10: 0}.get(chip().major, weights + inputs)
        stages = (chip().shared_memory_per_block_optin - _BARRIER_BYTES - reserved + spared) // (weights + inputs)
        if stages < 3:
            half = {"ROWS": self.ROWS // 2} if self.ROWS > 16 else {"DEPTH": self.DEPTH // 2}
            return self._replace(**half)._within(bits, reserved)
        return self._replace(num_stages=min(stages, self.num_stages))

    def tiles(self, rows: int, outputs: int) -> int:
        return -(-rows // self.ROWS) * -(-outputs // self.OUTPUTS)

    def run(self, inputs: int) -> int:
        """How many adjacent inputs Triton gives a thread: its `kWidth`. `mma.sync` deals them out to several MMAs."""
        if chip().major in (9, 10) and self.OUTPUTS % 64 == 0 and self.ROWS >= 16 and self.num_warps % 4 == 0:
            return 2
        return 4 if inputs % 128 == 0 else 8


@triton.constexpr_function
def pitch(inputs: int) -> int:
    """Of staged rows."""
    return -(-inputs // 128) * 128


@triton.jit
def mma_order(x: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Reorder the inputs of x [rows, inputs], for weights of so many bits."""
    SPAN: tl.constexpr = 64 * 8 // BITS
    spans = tl.reshape(x, [x.shape[0], x.shape[1] // SPAN, 4, SPAN // 8 // RUN, RUN // 2, 2, 2])
    # [thread, group of MMAs, MMA, half, element] -> [group, half, thread, MMA, element]
    return tl.reshape(tl.permute(spans, 0, 1, 3, 5, 2, 4, 6), x.shape)


@triton.jit
def as_staged(values: tl.tensor, BLOCK: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """`values` [rows, n] that bfloat16 holds, as that and in `mma_order`. They are rounded to Q8 unless BLOCK is 0."""
    if BLOCK:
        blocks = tl.reshape(values, [values.numel // BLOCK, BLOCK]).to(tl.float32)
        values = tl.reshape(round_q8(blocks), values.shape)
    return mma_order(values.to(tl.bfloat16), BITS, RUN)


@triton.jit
def stage(
    values: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Store `values` [1, n] in these `columns` of a staged `row`."""
    tl.store(row + columns, as_staged(values, BLOCK, BITS, RUN), columns < pitch(INPUTS))


@triton.jit
def byte_shifts(anywhere: tl.tensor, DEPTH: tl.constexpr = 128) -> tl.tensor:
    """For `weight_tile`, to be made outside its loop."""
    return as_loaded(8 * tl.arange(0, 2 if DEPTH == 64 else 4), anywhere)


@triton.jit
def weight_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    step: tl.tensor,
    shifts: tl.tensor,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    ALIGNMENT: tl.constexpr = 16,
    WAIT: tl.constexpr = False,
) -> tl.tensor:
    """bfloat16 [outputs, DEPTH] in `mma_order`, for the addresses [outputs] of rows of codes and of e8m0 scales."""
    OUTPUTS: tl.constexpr = codes.shape[0]
    SPAN: tl.constexpr = 64 * 8 // BITS
    SPANS: tl.constexpr = DEPTH // SPAN
    WORDS: tl.constexpr = SPAN * BITS // 32
    WHOLE: tl.constexpr = INPUTS % DEPTH == 0
    # With spans as the first axis, shared memory holds rows of 64 bytes, which threads read without bank conflicts.
    words = (step * SPANS + tl.arange(0, SPANS))[:, None, None] * WORDS + tl.arange(0, WORDS)
    packed = load_words(codes, words, None if WHOLE else words < INPUTS * BITS // 32, ALIGNMENT)
    packed = tl.reshape(tl.permute(packed, 1, 0, 2), [OUTPUTS, SPANS * WORDS])
    if INPUTS % 128 == 0 and DEPTH == 64:
        four = load_words(scales, step // 2 + tl.arange(0, 1), None, 4)
        exponents = four >> as_loaded(8 * tl.arange(0, 2) + step % 2 * 16, shifts)
    elif INPUTS % 128 == 0:  # Triton loads words ahead of their use, but not bytes
        fours = step * (DEPTH // 128) + tl.arange(0, DEPTH // 128)
        four = load_words(scales, fours, None if WHOLE else fours < INPUTS // 128, 4)
        exponents = tl.reshape(four[:, :, None] >> shifts, [OUTPUTS, DEPTH // 32])
    else:
        blocks = step * (DEPTH // 32) + tl.arange(0, DEPTH // 32)
        exponents = tl.load(scales[:, None] + blocks, blocks < INPUTS // 32, other=0)
    factors = e8m0_factors(exponents, BITS)
    return mma_order(unpack(packed, after_wgmma(factors) if WAIT else factors, BITS), BITS, RUN)


@triton.jit
def _input_tile(inputs: tl.tuple, first: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """[DEPTH, rows], from the input `first` on."""
    if isinstance(inputs[0], tl.tensor_descriptor):
        descriptor, top, left = inputs
        values = descriptor.load([top, left + first]).T
    else:
        staged, starts, real = inputs
        columns = tl.arange(0, DEPTH)[:, None]
        places = staged + first + (starts + columns)
        if pitch(INPUTS) % DEPTH:
            values = tl.load(places, real & (first + columns < pitch(INPUTS)), other=0.0)
        else:
            values = tl.load(places, real[None, :], other=0.0) if starts.shape[0] <= _MASKED_ROWS else tl.load(places)
    return values


@triton.jit
def multiply(
    codes: tl.tensor,
    scales: tl.tensor,
    inputs: tl.tuple,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
    anywhere: tl.tensor,
) -> tl.tensor:
    """bfloat16 [outputs, ROWS]: the weights of `weight_tile` times staged rows.

    `inputs` is a TMA descriptor, and the first row and column. Or it is an address, the rows' offsets from it, which
    must all be valid, and which rows are real.
    """
    sums = tl.zeros([codes.shape[0], ROWS], tl.float32)
    shifts = anywhere if DEPTH == 64 else byte_shifts(anywhere)
    for step in range(triton.cdiv(INPUTS, DEPTH)):
        values = _input_tile(inputs, step * DEPTH, INPUTS, DEPTH)
        sums = dot_bf16(weight_tile(codes, scales, step, shifts, BITS, INPUTS, DEPTH, RUN, WAIT=RUN == 2), values, sums)
    return to_bf16(sums * SHRINK)
