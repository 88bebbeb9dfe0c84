"""Time FreeToken 0.2.1 for against_freetoken.py, in a process of its own.

python -m benchmark.freetoken_engine FOLDER SLOTS CONTEXT WARM_STEPS TIMED_STEPS LONG_PROMPT CPU_THREADS

FOLDER has config.json and routes.npy, and gets figures.json. FreeToken asks for a later torch than ours, so install it
without its dependencies (Python 3.12, with nvcc 13, g++ and ninja on the PATH):

    pip install transformers==5.17.0 einops msgpack psutil
    pip install --no-deps freetoken==0.2.1 flashlib==0.4.0 apache-tvm-ffi==0.1.13.post3

Its optional flashinfer and sglang-kernel would replace only RMSNorm, the prefill's sort of routes and sampling. It
runs its default, bounded replay, and with random weights it reads no Engram table. Both favour it.
"""

import functools
import itertools
import json
import math
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}

import numpy as np
import torch
from freetoken.core import SamplingParams, get_global_ctx
from freetoken.engine import engine
from freetoken.engine.config import EngineConfig
from freetoken.llm import LLM
from freetoken.message import DetokenizeMsg
from freetoken.models.deepseek_v41.moe import MoE
from freetoken.moe import expert_banks
from tokenizers import Tokenizer, models
from torch import Tensor

DEFAULT_CHUNK = 8192
DISTINCT_LAYERS = 4  # of experts in host memory: 9.6 GB, which is far more than the CPU's caches hold


def write_model(source: Path) -> Path:
    """Prompts are ids, so its tokenizer is a stub."""
    config, folder = json.loads((source / "config.json").read_text()), source / "freetoken"
    del config["vision_config"]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1}, "</s>")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}')
    return folder


def dense_weights(wanted: dict[str, Tensor], *, device: torch.device, **_: Any) -> dict[str, Tensor]:
    """Its own filler makes every FP8 weight positive, which would send all tokens to the same experts."""

    def make(name: str, like: Tensor) -> Tensor:
        if like.dtype == torch.float8_e8m0fnu:  # one scale to a block of 32 x 32
            code = 127 - round(math.log2(32 * like.shape[-1]) / 2)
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


def force_routes(table: Tensor) -> None:
    """In decode steps, by position. The router still runs."""
    forward, of_step = MoE.forward, list[Tensor]()

    def router(choose: Callable[..., tuple[Tensor, Tensor]], layer: int) -> Callable[..., tuple[Tensor, Tensor]]:
        def forced(x: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
            nonlocal table
            (weights, chosen), batch = choose(x, **kwargs), get_global_ctx().batch
            if batch.is_prefill:
                return weights, chosen
            if layer == 0:
                table = table.to(x.device)
                of_step[:] = [table.index_select(0, batch.positions % len(table))]
            return weights, of_step[0][:, layer]

        return forced

    def with_router(moe: Any, *args: Any, **kwargs: Any) -> Any:
        if "forward" not in vars(moe.gate):
            moe.gate.forward = router(moe.gate.forward, moe.experts.layer_id)
        return forward(moe, *args, **kwargs)

    MoE.forward = with_router


class Peer(LLM):  # type: ignore[misc]
    """The offline engine, with a clock on its replies."""

    def __init__(self, folder: Path, warm_steps: int, **settings: Any) -> None:
        engine._make_dummy_weight_state_dict = dense_weights
        EngineConfig.distributed_addr = f"file://{folder}/group"  # in place of a listening port
        common = {"use_dummy_weight": True, "num_token_override": 1 << 19, "moe_prefill_hit_d2d": True}
        super().__init__(str(folder), moe_collect_stats=True, decode_log_interval=10**9, **common, **settings)
        self.cache, self.warm_steps, self.stamps = self.engine.moe_offload_cache, warm_steps, list[float]()

    def offline_send_result(self, reply: list[Any]) -> None:
        super().offline_send_result(reply)
        if any(isinstance(message, DetokenizeMsg) for message in reply):
            self.stamps.append(time.perf_counter())
            if len(self.stamps) == self.warm_steps:  # the next step is already launched, so the counts begin after it
                with torch.cuda.stream(self.engine.stream):
                    self.cache.reset_stats()

    def first_token(self, length: int, tokens: int = 1, chunk: int = DEFAULT_CHUNK) -> float:
        prompt = [random.randrange(3, 100_000) for _ in range(length)]
        self.stamps, self.prefill_budget, start = [], chunk, time.perf_counter()
        self.generate([prompt], SamplingParams(max_tokens=tokens, ignore_eos=True))
        torch.cuda.synchronize()
        return self.stamps[0] - start

    def decode(self, name: str, context: int, steps: int) -> dict[str, float]:
        self.first_token(context, self.warm_steps + steps + 1)
        misses = self.cache.num_layers * self.cache.decode_miss_stats()["missing_per_layer"]
        token_ms = 1e3 * (self.stamps[-1] - self.stamps[self.warm_steps]) / steps
        return {f"{name}_token_ms": token_ms, f"{name}_misses_a_token": misses}


def main(source: Path, slots: int, context: int, warm: int, timed: int, long_prompt: int, cpu_threads: int) -> None:
    folder, figures = write_model(source), dict[str, float]()

    def report(more: dict[str, float]) -> None:
        print(more, flush=True)
        figures.update(more)
        (source / "figures.json").write_text(json.dumps(figures))

    os.environ["FREETOKEN_BENCHBW_PATH"] = tuning = str(folder / "bandwidth.json")
    bench = ["--model", str(folder), "--cpu-threads", str(cpu_threads), "--out", tuning]
    subprocess.run([sys.executable, "-m", "freetoken.moe.benchbw", *bench], check=True)  # its own tuning of hybrid
    share_host_banks()
    force_routes(torch.from_numpy(np.load(source / "routes.npy")).int())
    peer = Peer(
        folder,
        warm,
        moe_strategy="hybrid",
        moe_cache_size=slots,
        moe_cpu_threads=cpu_threads,
        swa_decoder_replay="bounded",
        max_running_req=1,
        max_seq_len_override=long_prompt + 256,
        max_extend_tokens=long_prompt,
    )
    report(peer.decode("hybrid", context, timed))  # the CPU computes some of the misses
    peer.cache.decode_target = "gpu"
    peer.rebuild_cache(moe_cache_size=slots)
    report(peer.decode("copying", context, timed))
    report({"prompt_s": min(peer.first_token(long_prompt) for _ in range(2))})  # the first may compile
    report({"prompt_in_one_chunk_s": min(peer.first_token(long_prompt, chunk=long_prompt) for _ in range(2))})


if __name__ == "__main__":
    random.seed(0)
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
