"""Time FreeToken, a third-party engine, with every expert on the GPU, beside flash_slice.py's figures.

python -m benchmark.freetoken_slice [--family v4] [--experts N] [--output FILE]

FreeToken keeps these experts only in a cache, so each gets a fixed slot there, and an addition replaces the cache's
lookup. Streams share a cached prefix of 4,096 tokens and add 16 of their own: each attends to a whole context, but
they read the same memory. The longest sequence is capped. All of that favours it. A prefill still copies each layer's
experts within the GPU. freetoken_setup.py says how to install it.
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmark.freetoken_setup import Peer, random_ids, write_model

# isort: split
import torch
from freetoken.moe import offload_kernels
from torch import Tensor

from benchmark.record import parser, record
from benchmark.slice_config import WRITERS

STREAMS, CONTEXT, OWN_TOKENS, PROMPT = (1, 8, 64), 4096, 16, 8192
WARM_STEPS, TIMED_STEPS = 2, 8
BUFFER_LAYERS = 2  # its prefill takes the cache's first slots for two layers' experts


class ResidentPeer(Peer):
    def __init__(self, folder: Path) -> None:
        self._routes: dict[int, dict[int, Tensor]] = {}  # by rows and layer; a graph's replay refills them
        offload_kernels.ensure_experts = self._to_slots
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        super().__init__(
            folder,
            wo_b_gain=0.25,  # at full gain, attention builds up what all tokens share, which skews routing
            moe_strategy="offload",
            moe_cache_size=(BUFFER_LAYERS + text["num_hidden_layers"]) * text["n_routed_experts"],
            swa_decoder_replay="exact",  # every layer on every row
            max_running_req=max(STREAMS),
            cuda_graph_bs=list(STREAMS),
            max_seq_len_override=PROMPT + 256,
            num_token_override=1 << 16,
        )
        self._fill_cache()

    def _to_slots(self, cache: Any, layer: int, ids: Tensor) -> None:
        """Its own lookup would always hit, and for 64 streams takes minutes to compile."""
        ids += (BUFFER_LAYERS + layer) * cache.num_experts
        if torch.cuda.is_current_stream_capturing():
            self._routes.setdefault(len(ids), {})[layer] = ids

    def _fill_cache(self) -> None:
        cache, count = self.cache, self.cache.num_experts
        with torch.cuda.stream(self.engine.stream):
            experts = torch.arange(count, dtype=torch.int32, device=self.device)
            cache.src_indices[:count] = experts
            cache.num_indices.fill_(count)
            for layer in range(cache.num_layers):
                cache.ensure_experts(layer, slots := experts.clone())
                cache.slot_for_id[layer] = cache.evict_slots[:count] = slots
                cache.id_of_slot[slots] = layer * count + experts
                cache.copy_missing()
            cache.num_indices.zero_()  # so that no step copies any
        torch.cuda.synchronize()

    def decode_ms(self, prefix: list[int], streams: int) -> float:
        prompts, tokens = [prefix + random_ids(OWN_TOKENS) for _ in range(streams)], 1 + WARM_STEPS + TIMED_STEPS
        self.run(prompts, tokens, chunk=sum(map(len, prompts)))  # it admits prompts by their whole length
        if len(self.stamps) != tokens:
            raise SystemExit(f"FreeToken did not run the {streams} streams in one batch.")
        if not self.engine.graph_runner.buffer.logits[:streams].isfinite().all():
            raise SystemExit("FreeToken's logits are not finite.")
        return 1e3 * statistics.median(end - start for start, end in itertools.pairwise(self.stamps[WARM_STEPS:]))

    def experts_touched(self, streams: int) -> float:
        """The mean number of distinct experts in a layer, in the last step."""
        routes = self._routes[streams]
        touched = statistics.fmean(len(slots.cpu().unique()) for slots in routes.values())
        uniform = self.cache.num_experts * (1 - (1 - routes[0].shape[1] / self.cache.num_experts) ** streams)
        print(f"{streams} rows touch {touched:.1f} experts a layer; uniform routing would touch {uniform:.1f}")
        return touched

    def prefill_ms(self) -> float:
        seconds = self.prompt_s(PROMPT)
        if not 0 < self.cache.prefill_hit_rows == self.cache.prefill_total_rows:
            raise SystemExit("FreeToken's prefill copied experts from the host. Its warning above says why.")
        return 1e3 * seconds


def parse(card: str | None = None) -> argparse.Namespace:
    command = parser(__doc__, card=card)
    command.add_argument("--family", choices=WRITERS, default="v41", help="v4 is V4-Flash with 64 experts")
    command.add_argument("--experts", type=int, help="fewer a layer, for a trial; give it an --output of its own")
    return command.parse_args()


def main() -> None:
    options = parse(card="CARD")  # asking for the card's name starts CUDA, which FreeToken must be the first to do
    changes = {"n_routed_experts": options.experts} if options.experts else {}
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        peer = ResidentPeer(write_model(WRITERS[options.family](Path(folder), **changes)))
        output, name = parse().output, "v4_" * (options.family == "v4") + "freetoken"
        peer.run([prefix := random_ids(CONTEXT)])
        touched = {}
        for streams in STREAMS:
            key = f"decode_{streams}_4k_ms"
            record(output, {f"{name}_{key}": peer.decode_ms(prefix, streams)})
            touched[key] = round(peer.experts_touched(streams), 3)
        record(output, {f"{name}_experts_touched": touched})
        record(output, {f"{name}_prefill_8k_all_ms": peer.prefill_ms()})
        peer.shutdown()  # while the file of its process group is still there


if __name__ == "__main__":
    main()
