"""Inputs for the row-wise ops, and running a kernel the way that the server does."""

from testkit.kernels import DEVICE, assert_as_exact_as_reference, relative_error

import torch

from sgl_kernel_ext.formats import E4M3
from sgl_kernel_ext.reference.moe import Padding
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.weights import Fp8Weight

ON_GPU = DEVICE == "cuda"
ON_HOPPER = ON_GPU and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)
EPS = 1e-20


def randn(*shape, scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def fp8_weight(outputs, inputs):
    codes = randn(outputs, inputs, scale=90).clamp(-448, 448).to(E4M3).view(torch.uint8)
    return Fp8Weight(codes, torch.randint(112, 116, (outputs // 32, inputs // 32), dtype=torch.uint8, device=DEVICE))


def padding(rows, every=None):
    """Every so many rows are padding, from the second on. By default none is."""
    slots = torch.arange(rows + 1, dtype=torch.int32, device=DEVICE)[1:]
    return Padding(slots % every, 2) if every else Padding(slots, 0)


def strided(x):
    """The same values as some columns of a wider matrix, whose others are NaN."""
    wide = x.new_full((len(x), x.shape[1] + 64), torch.nan)
    wide[:, 32:-32] = x
    return wide[:, 32:-32]


def make_rows(sequences):
    """Rows of sequences given as (slot, first position, length, write_from), with fields that start off alignment."""
    fields = [(0,) * 6]
    for slot, start, length, write_from in sequences:
        fields += [(start + i, slot, i, length - 1 - i, 0, write_from) for i in range(length)]
    return Rows(torch.tensor(fields, dtype=torch.int32, device=DEVICE).T.contiguous())[1:]


def replayed(kernel, *args):
    """A kernel's result. On a GPU it comes from a graph replay into outputs that were filled with 0xFF."""
    result = kernel(*args)
    if not ON_GPU or not torch.cuda.memory_reserved():  # graphs need the caching allocator
        return result
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = kernel(*args)
    for output in result if isinstance(result, tuple) else [result]:
        output.view(torch.uint8).fill_(0xFF)
    graph.replay()
    torch.cuda.synchronize()
    return result


def assert_rounds_like_reference(actual, reference, exact):
    """As exact as the reference, and much nearer to it than its own rounding error: no rounding is left out."""
    assert (actual.shape, actual.dtype) == (reference.shape, reference.dtype)
    assert_as_exact_as_reference(actual, reference, exact)
    distance, rounding = relative_error(actual, reference), relative_error(reference, exact)
    assert distance <= 0.25 * rounding, f"{distance:.3g} from a reference whose rounding error is {rounding:.3g}"


def sizes_around_changes(plan, most):
    """One row, `most`, and the row counts on either side of each change in `plan(rows)`."""
    changes = [rows for rows in range(2, most + 1) if plan(rows) != plan(rows - 1)]
    return sorted({1, most, *changes, *(rows - 1 for rows in changes)})


def assert_batch_invariant(op, inputs, sizes):
    """The last rows of `inputs` get the same bits from `op` at each of these row counts as among all the rows."""

    def bits(rows):
        results = op(*(each[-rows:] for each in inputs))
        return [each.view(torch.uint8) for each in (results if isinstance(results, tuple) else [results])]

    together = bits(len(inputs[0]))
    differ = [n for n in sizes if not all(torch.equal(a[-n:], b) for a, b in zip(together, bits(n), strict=True))]
    assert not differ, f"other bits at {differ} rows than among {len(inputs[0])}"


def hard_rows(rows, width):
    return hardened(randn(rows, width))


def hardened(x):
    """Like the published model's activations: every third row is all positive, and every fourth has massive values."""
    x = x.clone()
    x[::3] = x[::3].abs()
    x[1::4, 7::1000] *= 300
    return x


def spread_scales(scales, binades):
    """Lower each e8m0 scale by up to this many binades. The published ones span 7 to 10."""
    return scales - torch.randint_like(scales, binades + 1)
