"""A checksum of a tensor that is the same however the tensor is divided.

It is the sum, modulo 2^64, of every word times a key of its column, of its row, and of its block of rows. The keys are
odd and pseudo-random, so a change to one word always shows. It guards against accidents, not against forgery.
"""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sgl_engram.layers.weights import Part

MODULUS = 1 << 64

_BLOCK_ROWS = 1 << 15  # torch leaves a vector of this length to the calling thread
_BLOCK_VALUES = 1 << 23  # a GPU needs 8 bytes of scratch for each
_THREADS = 8
_MIN_THREADED_BYTES = 1 << 18
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def definition() -> tuple[int, ...]:
    """Remembered checksums count only under the same one. Raise the first number whenever the arithmetic changes."""
    return 1, _BLOCK_ROWS, _BLOCK_VALUES


def key_of(*fields: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(fields).encode(), digest_size=8).digest()) | 1


def blocks(part: Part) -> Iterator[Part]:
    """`part`, cut wherever a block of the whole tensor's rows ends."""
    step, first, end = _block_rows(part), part.rows.start, part.rows.stop
    if first // step == (end - 1) // step:
        yield part
        return
    for edge in range(first - first % step, end, step):
        start, stop = max(edge, first), min(edge + step, end)
        yield replace(
            part, destination=part.destination[start - first : stop - first], origin=(start, *part.origin[1:])
        )


def checksums(of: Sequence[Part]) -> list[int]:
    """Of what each block's destination holds, computed on the device that it is on."""
    if not of:
        return []
    with ThreadPoolExecutor(_THREADS, "checksum") as threads:
        started = [threads.submit(_sum, block) if _worth_a_thread(block.destination) else None for block in of]
        sums = [future.result() if future else _sum(block) for block, future in zip(of, started, strict=True)]
    device = next((total.device for total in sums if not total.is_cpu), "cpu")  # tables may be on the host
    totals = torch.stack([total.to(device) for total in sums]).tolist()
    return [total * _block_key(block) % MODULUS for block, total in zip(of, totals, strict=True)]


def row_checksums(part: Part) -> Tensor:
    """int64 [rows] on the CPU, which add up to the checksum of `part`."""
    signed = [(block, (_block_key(block) + MODULUS // 2) % MODULUS - MODULUS // 2) for block in blocks(part)]
    return torch.cat([_row_terms(block) * key for block, key in signed]).cpu()


def _worth_a_thread(values: Tensor) -> bool:
    return values.is_cpu and values.nbytes >= _MIN_THREADED_BYTES


def _sum(block: Part) -> Tensor:
    return _row_terms(block).sum()


def _block_rows(part: Part) -> int:
    return min(max(_BLOCK_VALUES // math.prod(part.shape[1:]), 1), _BLOCK_ROWS)


def _block_key(block: Part) -> int:
    return key_of(block.name, block.origin[0] // _block_rows(block))


def _row_terms(block: Part) -> Tensor:
    values, row, column = block.destination, block.origin[0] % _block_rows(block), sum(block.origin[1:])
    values = (values if values.ndim == 2 else values[:, None]).view(_WORDS[values.element_size()])
    # Quantised codes are most of the bytes, and ranks divide them only between scale blocks, so four make a word.
    codes = values.dtype == torch.uint8 and block.name.endswith(".weight") and block.shape[-1] % 16 == 0
    first, count = (column // 4, values.shape[1] // 4) if codes else (column, values.shape[1])
    keys = _keys("columns", first, count, values.device)
    sums = _dot_on_cpu(values, keys, codes) if values.is_cpu else _dot(values, keys, codes)
    return sums * _keys("rows", 0, _BLOCK_ROWS, values.device)[row : row + len(values)]


def _dot(values: Tensor, keys: Tensor, in_fours: bool) -> Tensor:
    return ((values.view(torch.int32) if in_fours else values) * keys).sum(1)


def _dot_on_cpu(values: Tensor, keys: Tensor, in_fours: bool) -> Tensor:
    """The same in one pass, with no copy."""
    words = values.numpy().view(np.int32) if in_fours else values.numpy()
    return torch.from_numpy(np.einsum("rc,c->r", words, keys.numpy()))


@functools.cache
def _keys(axis: str, first: int, count: int, device: torch.device) -> Tensor:
    stream = hashlib.shake_128(axis.encode()).digest(8 * (first + count))
    return torch.from_numpy(np.frombuffer(stream, "<i8")[first:] | 1).to(device)
