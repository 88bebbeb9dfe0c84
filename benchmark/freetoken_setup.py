"""FreeToken 0.2.1, a third-party engine, with random weights. Import this before FreeToken or transformers.

FreeToken asks for a later torch than ours, so install it without its dependencies (Python 3.12, with nvcc 13, g++ and
ninja on the PATH):

    pip install transformers==5.17.0 einops msgpack psutil
    pip install --no-deps freetoken==0.2.1 flashlib==0.4.0 apache-tvm-ffi==0.1.13.post3

Its optional flashinfer and sglang-kernel would replace only RMSNorm, the prefill's sort of routes and sampling. With
random weights it reads no Engram table, which favours it.
"""

import functools
import itertools
import json
import math
import os
import random
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}

import torch
from freetoken.core import SamplingParams
from freetoken.engine import engine
from freetoken.engine.config import EngineConfig
from freetoken.llm import LLM
from freetoken.message import DetokenizeMsg
from freetoken.moe import expert_banks
from tokenizers import Tokenizer, models
from torch import Tensor

DEFAULT_CHUNK = 8192
DISTINCT_LAYERS = 4  # of experts in host memory: 9.6 GB at 128 a layer, which is far more than the CPU's caches hold

# FreeToken reads V4's shape from a second file, under these names. A field that is not here has the same name in both.
_V4_NAMES = {
    "hidden_size": "dim",
    "moe_intermediate_size": "moe_inter_dim",
    "num_hidden_layers": "n_layers",
    "num_hash_layers": "n_hash_layers",
    "num_attention_heads": "n_heads",
    "num_experts_per_tok": "n_activated_experts",
    "scoring_func": "score_func",
    "routed_scaling_factor": "route_scale",
    "qk_rope_head_dim": "rope_head_dim",
    "rms_norm_eps": "norm_eps",
    "sliding_window": "window_size",
    "original_max_position_embeddings": "original_seq_len",
    "factor": "rope_factor",
}


def write_model(source: Path) -> Path:
    """Prompts are ids, so its tokenizer is a stub."""
    config, folder = json.loads((source / "config.json").read_text()), source / "freetoken"
    folder.mkdir(exist_ok=True)
    if config["model_type"] == "deepseek_v4":
        shape = {_V4_NAMES.get(name, name): value for name, value in (config | config["rope_scaling"]).items()}
        (folder / "model_args.json").write_text(json.dumps(shape))
    else:
        del config["vision_config"]
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1}, "</s>")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}')
    return folder


def dense_weights(wanted: dict[str, Tensor], *, device: torch.device, wo_b_gain: float, **_: Any) -> dict[str, Tensor]:
    """Its own filler makes FP8 weights positive and hash tables zero, which sends all tokens to the same experts."""

    def make(name: str, like: Tensor) -> Tensor:
        module = name.rpartition(".")[0]
        if name.endswith("tid2eid"):
            experts = len(wanted[f"{module}.weight"])
            return torch.rand(len(like), experts, device=device).topk(like.shape[1]).indices
        if like.dtype == torch.float8_e8m0fnu:
            scaled = wanted[f"{module}.wo_a" if name.endswith("wo_a_scale") else f"{module}.weight"]
            gain = wo_b_gain if module.endswith("wo_b") else 1
            code = 127 - round(math.log2(scaled.shape[1]) / 2) + round(math.log2(gain))
            return torch.full(like.shape, code, dtype=torch.uint8, device=device).view(like.dtype)
        if like.ndim == 1:
            return torch.full_like(like, float(name.endswith(("norm.weight", "_scale"))), device=device)
        unit = like.dtype == torch.float8_e4m3fn or name.endswith("embed.weight")
        return torch.empty(like.shape, device=device).normal_(std=1 if unit else like.shape[-1] ** -0.5).to(like.dtype)

    return {name: make(name, like) for name, like in wanted.items()}


def share_host_banks() -> None:
    """Its own filler draws every byte on one core. This copies windows of one random pool."""
    pool, allocate = torch.randint(256, (16 << 20,), dtype=torch.uint8), expert_banks.HostBank
    turns = defaultdict[Any, Any](lambda: itertools.cycle(range(DISTINCT_LAYERS)))
    bank, filled = functools.cache(lambda shape, dtype, _turn: allocate(shape, dtype)), set[int]()

    def fill(role: str, tensor: Tensor) -> None:
        if tensor.data_ptr() in filled:
            return
        filled.add(tensor.data_ptr())
        rows = tensor.view(torch.uint8).flatten(1)
        if role.endswith("_scale"):
            rows.fill_(119)  # 2 ** -8
        else:
            rows.copy_(pool[64 * random.randrange(1 << 14) :].unfold(0, rows.shape[1], 4096)[: len(rows)])

    expert_banks.HostBank = lambda shape, dtype: bank(shape, dtype, next(turns[shape, dtype]))
    expert_banks._dummy_fill = fill


def random_ids(count: int) -> list[int]:
    return [random.randrange(3, 100_000) for _ in range(count)]


class Peer(LLM):  # type: ignore[misc]
    """The offline engine, with a clock on its replies. It refuses to start once this process has used CUDA."""

    def __init__(self, folder: Path, wo_b_gain: float = 1, **settings: Any) -> None:
        share_host_banks()
        engine._make_dummy_weight_state_dict = functools.partial(dense_weights, wo_b_gain=wo_b_gain)
        EngineConfig.distributed_addr = f"file://{folder}/group"  # in place of a listening port
        common = {"use_dummy_weight": True, "moe_prefill_hit_d2d": True, "decode_log_interval": 10**9}
        super().__init__(str(folder), **common, **settings)
        self.cache, self.stamps = self.engine.moe_offload_cache, list[float]()

    def offline_send_result(self, reply: list[Any]) -> None:
        super().offline_send_result(reply)
        if any(isinstance(message, DetokenizeMsg) for message in reply):
            self.stamp()

    def stamp(self) -> None:
        self.stamps.append(time.perf_counter())

    def run(self, prompts: list[list[int]], tokens: int = 1, chunk: int = DEFAULT_CHUNK) -> float:
        """The seconds to the first token. Afterwards `stamps` has the time of each step that gave tokens."""
        self.stamps, self.prefill_budget, start = [], chunk, time.perf_counter()
        self.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True))
        torch.cuda.synchronize()
        return self.stamps[0] - start

    def prompt_s(self, length: int, chunk: int = DEFAULT_CHUNK) -> float:
        return min(self.run([random_ids(length)], chunk=chunk) for _ in range(2))  # the first may compile
