"""Prompts of chosen lengths, cut from ordinary text."""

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
    draw = random.Random(0)
    if config.tokenizer_file is None:
        if file:
            raise StartupError("--text needs a tokenizer, and the model has none.")
        return [draw.choices(range(config.vocab_size), k=length) for length in lengths for _ in range(PER_LENGTH)]
    tokenizer = Tokenizer(config.tokenizer_file)
    (ids,) = tokenizer.encode_plain([read_text(file) if file else "\n".join(topics.values())])
    if len(ids) < max(lengths):
        raise StartupError(f"The text has {len(ids)} tokens, too few for a prompt of {max(lengths)}; see --text.")
    opening = tokenizer.encode("")
    cuts = [(draw.randint(0, len(ids) - length), length) for length in lengths for _ in range(PER_LENGTH)]
    return [(opening + ids[start : start + length])[:length] for start, length in cuts]
