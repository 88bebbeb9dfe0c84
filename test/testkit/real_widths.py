"""A few layers at the published widths, with one of each kind of layer and random weights."""

import tempfile
from pathlib import Path

from benchmark.slice_config import write_config
from testkit.in_process import InProcess


def write_real_widths(folder, experts=8):
    write_config(
        Path(folder),
        num_hidden_layers=4,
        compress_ratios=[0, 2, 1, 1],
        kv_source_layer_ids=[1, 2],
        index_source_layer_ids=[1, 2, 3],
        candidate_source_layer_id=2,
        engram_layer_ids=[1],
        engram_vocab_size=10_000,
        n_routed_experts=experts,
        num_nextn_predict_layers=1,
        dspark_target_layer_ids=[1, 2, 3],
        dspark_n_routed_experts=min(experts // 2, 8),
    )


def real_widths(wrap_ops=None, experts=8, **flags):
    with tempfile.TemporaryDirectory() as folder:
        write_real_widths(folder, experts)
        return InProcess(
            folder, wrap_ops, load_format="dummy", language_only=True, **{"max_total_tokens": 32768} | flags
        )
