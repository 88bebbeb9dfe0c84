"""Engram: hash the last few tokens into table rows, fetch them, and gate them into the residual streams.

Token ids are int32. An id past the vocabulary stands for a position inside an image.
History is int32 [slots, ngram - 1]: the ids before a sequence's first row here, oldest first.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_kernel_ext.formats import Q8
from sgl_kernel_ext.reference.norm import inverse_rms
from sgl_kernel_ext.rows import Rows


@dataclass(frozen=True)
class HashConstants:
    token_map: Tensor  # int32 [vocabulary]: id -> compressed id
    pad: int  # the compressed id of a look-back that is blocked
    multipliers: Tensor  # int64 [layers, ngram]
    primes: Tensor  # int64 [layers, columns]; column = (n-gram size - 2) * heads + head
    offsets: Tensor  # int64 [layers, columns]


def _look_back(ids: Tensor, rows: Rows, history: Tensor, count: int) -> Tensor:
    """[rows, count]: each row's id and those before it, newest first."""
    back = torch.arange(count, device=ids.device)
    beyond = back - rows.before[:, None]
    fresh = ids[(torch.arange(len(ids), device=ids.device)[:, None] - back).clamp_min(0)]
    return fresh.where(beyond <= 0, history[rows.slots[:, None], history.shape[1] - beyond.clamp_min(1)])


def engram_hash(ids: Tensor, rows: Rows, history: Tensor, constants: HashConstants) -> Tensor:
    """int64 [rows, layers, columns]: the table rows. The sequence's start and images block what lies before them."""
    ngram, vocabulary = constants.multipliers.shape[1], len(constants.token_map)
    tokens = _look_back(ids, rows, history, ngram)
    blocks = (torch.arange(ngram, device=ids.device) > rows.positions[:, None]) | (tokens >= vocabulary)
    folded = constants.token_map[tokens.clamp(0, vocabulary - 1)].where(blocks.cumsum(1) == 0, constants.pad)
    terms = folded[:, None].long() * constants.multipliers
    hashes = [terms[..., 0]]
    for back in range(1, ngram):
        hashes.append(hashes[-1] ^ terms[..., back])
    heads = constants.primes.shape[1] // (ngram - 1)
    return torch.stack(hashes[1:], -1).repeat_interleave(heads, -1) % constants.primes + constants.offsets


def engram_advance(ids: Tensor, rows: Rows, history: Tensor) -> None:
    """Shift each sequence's rows into its history."""
    last = rows.after == 0
    history[rows.slots[last]] = _look_back(ids, rows, history, history.shape[1]).flip(1)[last]


def engram_gather(codes: Tensor, scales: Tensor, table_rows: Tensor, dtype: torch.dtype) -> Tensor:
    """table_rows int64 [rows, columns], strided -> their values side by side, [rows, columns * dim].

    `codes` is e4m3 uint8 [table rows, dim] and `scales` is e8m0 uint8 [table rows, dim / 32]. Offsets pass 2^32.
    """
    return Q8.dequantize(codes[table_rows], scales[table_rows]).flatten(1).to(dtype)


def engram_gate(
    streams: Tensor, projected: Tensor, q_weight: Tensor, k_weight: Tensor, in_image: Tensor, eps: float
) -> Tensor:
    """Add the memory's value to each of streams [rows, copies, width], as far as its key agrees with the stream.

    `projected` is [rows, (copies + 1) * width]: a key per stream, then the value. The weights are [copies, width].
    """
    _, copies, width = streams.shape
    keys, value = projected.float().reshape(-1, copies + 1, width).tensor_split([copies], 1)
    agreement = (streams.float() * q_weight.float() * k_weight.float() * keys).sum(-1, keepdim=True)
    agreement = agreement * inverse_rms(streams, eps) * inverse_rms(keys, eps) / math.sqrt(width)
    gate = agreement.abs().clamp_min(1e-6).sqrt().copysign(agreement).sigmoid()
    return (streams.float() + gate.where(~in_image[:, None, None], 0) * value).to(streams.dtype)
