"""Time FreeToken 0.2.1 for against_freetoken.py, in a process of its own.

python -m benchmark.freetoken_engine FOLDER SLOTS CONTEXT WARM_STEPS TIMED_STEPS LONG_PROMPT CPU_THREADS

FOLDER has config.json and routes.npy, and gets figures.json. It runs its default, bounded replay, which favours it.
"""

import json
import os
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmark.freetoken_setup import Peer, random_ids, write_model

# isort: split
import numpy as np
import torch
from freetoken.core import get_global_ctx
from freetoken.models.deepseek_v41.moe import MoE
from torch import Tensor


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


class CachingPeer(Peer):
    """Counts the misses of the timed steps."""

    def __init__(self, folder: Path, warm_steps: int, **settings: Any) -> None:
        super().__init__(folder, moe_collect_stats=True, **settings)
        self.warm_steps = warm_steps

    def stamp(self) -> None:
        super().stamp()
        if len(self.stamps) == self.warm_steps:  # the next step is already launched, so the counts begin after it
            with torch.cuda.stream(self.engine.stream):
                self.cache.reset_stats()

    def decode(self, name: str, context: int, steps: int) -> dict[str, float]:
        self.run([random_ids(context)], self.warm_steps + steps + 1)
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
    force_routes(torch.from_numpy(np.load(source / "routes.npy")).int())
    peer = CachingPeer(
        folder,
        warm,
        moe_strategy="hybrid",
        moe_cache_size=slots,
        moe_cpu_threads=cpu_threads,
        swa_decoder_replay="bounded",
        max_running_req=1,
        num_token_override=1 << 19,
        max_seq_len_override=long_prompt + 256,
        max_extend_tokens=long_prompt,
    )
    report(peer.decode("hybrid", context, timed))  # the CPU computes some of the misses
    peer.cache.decode_target = "gpu"
    peer.rebuild_cache(moe_cache_size=slots)
    report(peer.decode("copying", context, timed))
    report({"prompt_s": peer.prompt_s(long_prompt)})
    report({"prompt_in_one_chunk_s": peer.prompt_s(long_prompt, chunk=long_prompt)})


if __name__ == "__main__":
    random.seed(0)
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
