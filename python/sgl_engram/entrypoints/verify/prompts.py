"""Prompts of chosen lengths, cut from ordinary text. They begin with BOS, whose row has the largest activations."""

import random
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.text_files import read_text
from sgl_engram.frontend.tokenizer import Tokenizer

PER_LENGTH = 2


def make_prompts(config: ModelConfig, lengths: Sequence[int], file: Path | None) -> list[list[int]]:
    """Without a file the text is Python's own manual, and without a tokenizer the ids are random."""
    draw, opening = random.Random(0), list(config.bos_token_ids)
    if config.tokenizer_file is None:
        if file:
            raise StartupError("--text needs a tokenizer, and the model has none.")
        ids = draw.choices(range(config.vocab_size), k=2 * max(lengths))
    else:
        tokenizer = Tokenizer(config.tokenizer_file)
        ids = list(*tokenizer.encode_plain([read_text(file) if file else "\n".join(topics.values())], cache_scope=""))
        opening = tokenizer.encode("") or opening  # V4.1's leaves BOS to the chat template
    if len(ids) < max(lengths):
        raise StartupError(f"The text has {len(ids)} tokens, too few for a prompt of {max(lengths)}; see --text.")
    cuts = [(draw.randint(0, len(ids) - length), length) for length in lengths for _ in range(PER_LENGTH)]
    return [[*opening, *ids[start : start + length]][:length] for start, length in cuts]
