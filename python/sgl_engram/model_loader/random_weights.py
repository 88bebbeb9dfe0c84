"""Random weights, for `--load-format dummy`: sized so that activations stay near 1 and routing stays even."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sgl_engram.layers.weights import Part, Role
from sgl_kernel_ext.formats import E4M3, E4M3_MAX

_FP8_RMS = 100.0
_FP4_RMS = 2.9  # of uniformly random codes
_PIECE = 1 << 26
_DISTINCT_TABLE_ROWS = 65521  # a prime, so that the repeats line up with nothing
_BLOCK_ROLES: dict[Role, Role] = {"table codes": "fp8 codes", "table scales": "fp8 scales", "table rows": "embedding"}


class RandomWeights:
    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def fill(self, parts: Sequence[Part]) -> None:
        for part in parts:
            tensor, generator = part.destination, self._generator
            generator.manual_seed(zlib.crc32(f"{part.name}{part.origin}".encode()))  # so that ranks' copies agree
            match part.role:
                case "matrix" | "embedding" | "gain" | "offset":
                    self._fill_plain(part)
                case "fp8 codes":
                    self._fill_fp8(tensor)
                case "fp4 codes":
                    tensor.random_(generator=generator)
                case "fp8 scales":
                    self._fill_scales(part, _FP8_RMS)
                case "fp4 scales":
                    self._fill_scales(part, _FP4_RMS)
                case "table codes" | "table scales" | "table rows":
                    self._fill_table(part)
                case "expert ids":  # distinct in each row
                    draws = torch.rand(len(tensor), part.experts, generator=generator, device=tensor.device)
                    tensor.copy_(draws.topk(tensor.shape[1]).indices)

    def _fill_plain(self, part: Part) -> None:
        """Drawn as bfloat16 whatever the activations are, so that both dtypes serve one model."""
        tensor, generator = part.destination, self._generator
        dtype = torch.float32 if part.precise else torch.bfloat16
        drawn = (
            tensor if tensor.dtype == dtype and tensor.is_contiguous() else tensor.new_empty(tensor.shape, dtype=dtype)
        )
        if part.role == "gain":
            drawn.uniform_(0.8, 1.2, generator=generator)
        else:
            spread = {"matrix": part.shape[-1] ** -0.5, "offset": 0.005}.get(part.role, 1)
            drawn.normal_(0, spread, generator=generator)
        tensor.copy_(drawn)

    def _fill_table(self, part: Part) -> None:
        """Repeats of one block, which is quick in host memory too, and the same however the rows are divided."""
        block = part.destination.new_empty(_DISTINCT_TABLE_ROWS, part.shape[1], device=self._generator.device)
        self.fill([replace(part, role=_BLOCK_ROLES[part.role], destination=block, origin=(0, 0))])
        block = block.roll(-part.origin[0], 0).to(part.destination.device)
        for rows in part.destination.split(len(block)):
            rows.copy_(block[: len(rows)])

    def _fill_fp8(self, codes: Tensor) -> None:
        for piece in codes.view(-1).split(_PIECE):
            values = torch.empty_like(piece, dtype=torch.bfloat16).normal_(0, _FP8_RMS, generator=self._generator)
            piece.view(E4M3).copy_(values.clamp_(-E4M3_MAX, E4M3_MAX))

    def _fill_scales(self, scales: Part, code_rms: float) -> None:
        """Three neighbouring powers of two, around the one that keeps a GEMM's output at its input's scale."""
        unit = 127 - math.ceil(math.log2(code_rms * math.sqrt(scales.shape[-1] * scales.block)))
        scales.destination.random_(unit - 1, unit + 2, generator=self._generator)
