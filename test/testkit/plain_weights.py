"""A checkpoint's tensors and vocabulary, as the plain model wants them."""

import re
import unicodedata

import torch
from safetensors.torch import load_file

EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(w\d)")


def read_weights(checkpoint):
    """Every tensor in float32, by its name without `.weight`. Routed experts are stacked, as `...experts.w1`."""
    stored = {}
    for shard in checkpoint.glob("*.safetensors"):
        stored |= load_file(shard)
    weights, stacks = {}, {}
    for key, tensor in stored.items():
        if key.endswith(".scale"):
            continue
        name = key.removesuffix(".weight")
        values = _unpack_fp4(tensor) if tensor.dtype == torch.int8 else tensor.float()
        if f"{name}.scale" in stored:
            scale = 2.0 ** (stored[f"{name}.scale"].view(torch.uint8).float() - 127)
            for axis in (0, 1):
                scale = scale.repeat_interleave(values.shape[axis] // scale.shape[axis], axis)
            values = values * scale
        if expert := EXPERT.fullmatch(name):
            stacks.setdefault(f"{expert[1]}.{expert[3]}", {})[int(expert[2])] = values
        else:
            weights[name] = values
    return weights | {name: torch.stack([stack[e] for e in sorted(stack)]) for name, stack in stacks.items()}


def _unpack_fp4(packed):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    pairs = packed.view(torch.uint8).long()
    return torch.cat([magnitudes, -magnitudes])[torch.stack([pairs % 16, pairs // 16], -1).flatten(1)]


def fold_vocabulary(tokenizer):
    """Each token's class, when case, accents and spacing are ignored. Enough for the test tokenizers' alphabet."""
    classes, folded_ids = {}, []
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        decomposed = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
        key = "".join(char.lower() for char in decomposed if not unicodedata.category(char).startswith("M"))
        key = re.sub(r"[ \t\r\n]+", " ", key)
        if "\ufffd" in text:
            key = tokenizer.id_to_token(token)
        elif key != " ":
            key = key.strip(" \v\f\x85") or text
        folded_ids.append(classes.setdefault(key, len(classes)))
    return folded_ids
