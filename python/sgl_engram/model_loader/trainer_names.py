"""Trainers' converters name DeepSeek's tensors in transformers' style, which its checkpoints do not use."""

import re

from sgl_engram.model_loader.inventory import Inventory

_WORDS = {
    "embed_tokens": "embed",
    "lm_head": "head",
    "self_attn": "attn",
    "mlp": "ffn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "topk": "gate",
    "e_score_correction_bias": "bias",
    "e_score_correction_bias_vl": "bias_vl",
    "weight_scale_inv": "scale",
}


def checkpoint_label(label: str, inventory: Inventory) -> str:
    """`label`, renamed if that makes it a tensor of the model. It may end in a range of rows."""
    if label.startswith("vision."):  # whose `mlp` is the checkpoint's own word
        return label
    name, bracket, rows = label.partition("[")
    renamed = re.sub(r"\w+", lambda word: _WORDS.get(word[0], word[0]), name.removeprefix("model."))
    is_known = renamed in inventory.specs or renamed.startswith(inventory.unused_prefixes)
    return renamed + bracket + rows if is_known and name not in inventory.specs else label
