"""Drawing tokens, with noise that depends only on (seed, position, token id), and scoring them."""

from dataclasses import dataclass

import torch
from torch import Tensor

NO_TOKEN = -1  # drawn for a row that holds NaN or +inf, or only -inf

# SplitMix64's constants, as the signed values that int64 arithmetic wraps them to.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64


@dataclass(frozen=True)
class Draws:
    """How each row is drawn. The three filters all judge the distribution at `temperature`, and keep ties."""

    temperatures: Tensor  # float32 [rows]; 0 takes the first largest logit
    top_k: Tensor  # int32 [rows]: keeps tokens that fewer than this many beat; 0 keeps all
    top_p: Tensor  # float32 [rows]: keeps tokens whose betters weigh less than this; 1 keeps all
    min_p: Tensor  # float32 [rows]: keeps tokens at least this likely, relative to the best
    seeds: Tensor  # int64 [rows]
    positions: Tensor  # int32 [rows]
    filtered: bool  # whether any row has a top_k or top_p


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << 64 - bits) - 1)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * MIX_1
    x = (x ^ _shift(x, 27)) * MIX_2
    return x ^ _shift(x, 31)


def gumbel_noise(seeds: Tensor, positions: Tensor, vocabulary: int) -> Tensor:
    """float32 [rows, vocabulary]. The largest values come from uniforms near 0, where float32 is finest."""
    keys = _mix(_mix(seeds) + (positions.long() + 1) * GOLDEN)
    bits = _shift(_mix(keys[:, None] + (torch.arange(vocabulary, device=seeds.device) + 1) * GOLDEN), 32)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_max(1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _least_kept(scaled: Tensor, draws: Draws) -> Tensor:
    """[rows, 1]: the smallest of `scaled` that top_k and top_p keep."""
    ordered = scaled.sort(descending=True).values
    probabilities = ordered.softmax(-1)
    top_k, top_p = draws.top_k[:, None], draws.top_p[:, None]
    kept = (probabilities.cumsum(-1) - probabilities < top_p) | (top_p >= 1)
    kept &= (torch.arange(scaled.shape[1], device=scaled.device) < top_k) | (top_k == 0)
    return ordered.where(kept, torch.inf).amin(-1, keepdim=True)


def mask_tokens(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """Set the tokens that are not allowed to -inf, in some ascending `rows`, int32 [count], of float32 `logits`.

    `masks` is int32 [count, vocabulary / 32 rounded up]. Token t is allowed if bit t % 32 of word t // 32 is set.
    """
    bits = masks[..., None] >> torch.arange(32, dtype=torch.int32, device=masks.device)
    logits[rows] = logits[rows].where((bits & 1).flatten(1)[:, : logits.shape[1]].bool(), -torch.inf)


def _draw(scaled: Tensor, draws: Draws) -> Tensor:
    kept = scaled >= draws.min_p.log()[:, None]
    if draws.filtered:
        kept &= scaled >= _least_kept(scaled, draws)
    return (scaled + gumbel_noise(draws.seeds, draws.positions, scaled.shape[1])).where(kept, -torch.inf).argmax(-1)


def sample(logits: Tensor, draws: Draws) -> Tensor:
    """float32 [rows, vocabulary] -> int32 [rows]."""
    peak, tokens = logits.amax(-1, keepdim=True), logits.argmax(-1)
    greedy = draws.temperatures == 0
    if not greedy.all():
        tokens = tokens.where(greedy, _draw((logits - peak) / draws.temperatures.where(~greedy, 1)[:, None], draws))
    return tokens.where(peak[:, 0].isfinite(), NO_TOKEN).int()


def top_tokens(logits: Tensor, count: int) -> Tensor:
    """int64 [rows, count]: the best tokens, best first. Ties go to the lowest id, which `topk` does not promise."""
    if count == 0:
        return logits.new_empty(len(logits), 0, dtype=torch.int64)
    bits = logits.nan_to_num(torch.inf, torch.inf, -torch.inf).view(torch.int32)
    ordered = bits.where(bits >= 0, -(bits & 0x7FFFFFFF)).long()
    return ((ordered << 32) - torch.arange(logits.shape[1], device=logits.device)).topk(count).indices


def logprobs(logits: Tensor, token_ids: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """float32 [rows, vocabulary] -> the logprobs of int64 `token_ids` [rows, n], and the `top` best with their ids."""
    every, top_ids = logits.log_softmax(-1), top_tokens(logits, top)
    return every.gather(1, token_ids), every.gather(1, top_ids), top_ids
