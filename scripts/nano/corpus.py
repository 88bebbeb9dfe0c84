"""The tokenizer, and conversations rendered by the server's chat template and packed into rows."""

import dataclasses
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, trainers

from scripts.nano import lessons, wording
from scripts.nano.checkpoint import CELL, IMAGE_END, IMAGE_NEWLINE, IMAGE_START, SHAPE
from scripts.nano.pictures import COLOURS
from sgl_engram.chat.conversation import Conversation
from sgl_engram.chat.deepseek.markup import GROUNDING
from sgl_engram.chat.deepseek.template import DeepseekTemplate
from sgl_engram.frontend.tokenizer import Tokenizer
from testkit.make_tokenizer import BOS, EOS, IMAGE, MARKERS, PAD

ROW = SHAPE.window
GAP = SHAPE.engram_ngram - 1  # this much padding looks to Engram like the start of a sequence
CONTROLS = [BOS, EOS, PAD, *MARKERS]
MARKUP = [
    *' calls>\n<| calls>| invoke name="|">\n<| parameter name="|" string="true">|" string="false">'.split("|"),
    *" parameter>\n</| invoke>\n</| invoke>\n<|\n\n<|</|<tool_result>|</tool_result>".split("|"),
    *'{"name": "|", "description": "|", "parameters": |{"type": "object", "properties": {|, "required": ["'.split("|"),
    *'": {"type": "string"|, "additionalProperties": false|, "enum": ["celsius", "fahrenheit"]'.split("|"),
    "Reasoning Effort: ",
    " (range 1-100, the higher the value, the more thorough the reasoning)\n\n",
    *sorted(set(wording.WEATHER_TOOLS) - {"weather"}),
]
# What follows ": ", " in " or " for " has no leading space, so a reply can copy it token for token.
PIECES = r"""(?i: in | for )|: |"| ?\p{L}+| ?\p{N}{1,2}|\n+|[^ ]| """


def build_tokenizer(seed: int) -> tokenizers.Tokenizer:
    """Byte-level BPE. The template's fixed text gets whole tokens, which keeps a prompt with tools short."""
    rng = random.Random(seed)
    phrases = sorted({*MARKUP, *_tool_instructions()}, key=lambda text: (-len(text), text))
    pieces = "|".join([*(re.sub(r"[][(){}|.*+?^$]", r"\\\g<0>", text) for text in phrases), PIECES])
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pieces), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    messages = [message for _ in range(4000) for message in lessons.conversation(rng).messages]
    texts = [text for message in messages for text in (*message.parts, message.reasoning) if isinstance(text, str)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=SHAPE.vocab, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)

    numbers = [f"{space}{n}" for n in range(lessons.HIGHEST_COUNT + 1) for space in ("", " ")]
    names = [*(f" {name}" for name in (*wording.NUMBERS, *COLOURS)), "city", "location", "weather"]
    whole = [as_bytes.pre_tokenize_str(text)[0][0] for text in (*phrases, *numbers, *names)]
    vocabulary, merges = dict.fromkeys([BOS, EOS, PAD, *sorted(alphabet), *whole]), []
    for left, right in json.loads(tokenizer.to_str())["model"]["merges"]:
        if len(vocabulary) + len(MARKERS) < SHAPE.vocab:
            vocabulary[left + right] = None
            merges.append((left, right))
    tokenizer.model = models.BPE({text: at for at, text in enumerate(vocabulary)}, merges, ignore_merges=True)
    tokenizer.add_special_tokens([AddedToken(text, normalized=False, special=True) for text in (BOS, EOS, PAD)])
    tokenizer.add_tokens([AddedToken(text, normalized=False, special=text in GROUNDING) for text in MARKERS])
    return tokenizer


def _tool_instructions() -> list[str]:
    """The lines of the template's text about tools, cut at control tokens."""
    import deepseek_recipe as recipe

    offer = recipe.Conversation(
        [recipe.UserMessage("")], thinking_mode=False, tools=[recipe.ToolDefinition("", "", {})]
    )
    prompt = recipe.DeepseekV41Encoding().render_conversation(offer).prompt
    texts = re.split("|".join([*CONTROLS, r'\{"name".*']), prompt)
    return [line for text in texts for line in re.findall(r"(?s).{1,200}", text) if len(line) > 3]


class Corpus:
    def __init__(self, checkpoint: Path) -> None:
        tokenizer = Tokenizer(checkpoint / "tokenizer.json")
        self._ids = {text: tokenizer.encode(text)[0] for text in CONTROLS}
        self._template = DeepseekTemplate(tokenizer, self._ids[IMAGE], "system")

    def rows(self, count: int, seed: int) -> np.ndarray:
        """int16 [count, ROW]. A token that the model should learn to write is stored as its complement."""
        rng = random.Random(seed)
        rows: list[list[int]] = []
        filling: list[list[int]] = [[] for _ in range(16)]
        while len(rows) < count:
            tokens = self._example(lessons.conversation(rng))
            if not tokens:
                continue
            filling.sort(key=len, reverse=True)
            row = next((row for row in filling if len(row) + len(tokens) <= ROW), None)
            if row is None:
                rows.append((filling[0] + [self._ids[PAD]] * ROW)[:ROW])
                row = filling[0] = []
            row += tokens + [self._ids[PAD]] * GAP
        return np.array(rows, np.int16)

    def _example(self, conversation: Conversation) -> list[int]:
        """Of a long conversation, what the last window holds; or nothing, if its tools would be out of sight."""
        tokens = list(self._marked(conversation))
        if len(tokens) <= ROW:
            return tokens
        tokens = tokens[-ROW:]
        if conversation.tools or self._ids["<｜User｜>"] not in tokens:
            return []
        start = tokens.index(self._ids["<｜User｜>"])
        return [max(token, ~token) for token in tokens[:start]] + tokens[start:]

    def _marked(self, conversation: Conversation) -> Iterator[int]:
        # Left open, the last reply keeps its reasoning.
        rendering = self._template.render(dataclasses.replace(conversation, continues=True), 10**6, cache_scope="")
        replies = (message for message in conversation.messages if message.role == "assistant")
        colours = (list(COLOURS).index(str(image.source)) for image in rendering.images)
        ids, is_taught = [*rendering.input_ids, self._ids[EOS]], False
        for previous, token in zip([None, *ids], ids):
            if token == self._ids[IMAGE]:
                yield from (IMAGE_START, CELL + next(colours), IMAGE_NEWLINE, IMAGE_END)
            else:
                yield ~token if is_taught else token
            if previous == self._ids["<｜Assistant｜>"]:  # this token opens or skips the reasoning, and ends the prompt
                is_taught = lessons.is_taught(next(replies))
            elif token == self._ids[EOS]:
                is_taught = False
