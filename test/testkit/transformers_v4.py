"""A tiny DeepSeek-V4 checkpoint as a transformers model, in float32 and with no rounding."""

import json

import torch
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

from testkit.make_v4_fixture import read_dequantized

# Published name to transformers' name: substrings, replaced in this order.
RENAMES = (
    ("indexer.compressor.", "indexer."),
    ("indexer.weights_proj", "indexer.scorer.weights_proj"),
    (".indexer.", ".compressor.indexer."),
    (".attn.", ".self_attn."),
    (".ffn.", ".mlp."),
    (".attn_norm", ".input_layernorm"),
    (".ffn_norm", ".post_attention_layernorm"),
    ("hc_attn_", "attn_hc."),
    ("hc_ffn_", "ffn_hc."),
    ("hc_head_", "hc_head.hc_"),
    ("embed.", "embed_tokens."),
    (".norm.", ".kv_norm."),
    (".q_norm", ".q_a_norm"),
    (".attn_sink", ".sinks"),
    (".ape", ".position_bias"),
    (".gate.bias", ".gate.e_score_correction_bias"),
    *((f".w{part}.", f".{part}_proj.") for part in ("q_a", "q_b", "kv", "gate", "o_a", "o_b")),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
)


def load_model(folder):
    fields = json.loads((folder / "config.json").read_text())
    for key in ("quantization_config", "expert_dtype", "torch_dtype", "use_cache"):
        del fields[key]
    config = DeepseekV4Config(**fields, attn_implementation="eager", experts_implementation="eager", use_cache=False)
    weights, state = read_dequantized(folder), {}
    for layer in range(config.num_hidden_layers):
        experts = [f"layers.{layer}.ffn.experts.{e}" for e in range(config.n_routed_experts)]
        w1, w2, w3 = (torch.stack([weights.pop(f"{p}.w{n}.weight") for p in experts]) for n in (1, 2, 3))
        state[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = torch.cat([w1, w3], 1)
        state[f"model.layers.{layer}.mlp.experts.down_proj"] = w2
    state["lm_head.weight"] = weights.pop("head.weight")
    for name, w in weights.items():
        if not name.startswith("mtp."):
            for old, new in RENAMES:
                name = name.replace(old, new)
            state[f"model.{name}"] = w
    model = DeepseekV4ForCausalLM(config).float().eval()
    model.load_state_dict(state, strict=True)
    return model
