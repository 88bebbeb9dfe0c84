"""A model made of hashes, in which a wrong or stale record anywhere changes the next token.

`HashRunner` runs it through the real pools and batches. `plain_reply` computes it from the tokens alone.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from sgl_engram.batch.forward_batch import DecodeInputs, ForwardBatch
from sgl_engram.batch.schedule_batch import SpanResult
from sgl_engram.configs.state import Cone, PagedPool, Record, Ring, StateSpec
from sgl_engram.model_executor.ngram_embedding_manager import NgramEmbeddingManager
from sgl_engram.protocol.messages import TokenLogprobs
from sgl_kernel_ext.rows import Rows

VOCABULARY = 4  # so small that replies repeat, and generated tokens get cache hits
LAYERS, WINDOW, LOOK_BACK = 4, 3, 2
SOURCES = (1, 2)
NAN_TOKEN = VOCABULARY  # a row that is fed this has no finite logits

_RECORD = Record(1, "float32")


def state(drafts, overlap=0):
    """With an `overlap`, a paged record is also made from so many earlier positions, as in DeepSeek-V4."""
    pools = tuple(PagedPool(str(layer), 1, _RECORD) for layer in SOURCES)
    windows = Ring("windows", LAYERS, WINDOW + overlap, _RECORD, True, 1 + drafts)
    groups = Ring("groups", len(SOURCES), 1 + overlap, _RECORD, False, 1 + drafts)
    return StateSpec(pools, (windows, groups), Cone(LAYERS, WINDOW, SOURCES[-1], overlap=overlap))


def digest(*values):
    return float(hash(values) % 1_000_003)  # float32 holds it exactly


def plain_states(tokens, decoder_floor=0, overlap=0):
    """For each position, the value that leaves each layer."""
    values = [digest(*tokens[max(p - LOOK_BACK, 0) : p + 1]) for p in range(len(tokens))]
    shared, leaving = [], []
    for layer in range(LAYERS):
        if layer in SOURCES:
            shared = [digest(*values[max(p - overlap, 0) : p + 1]) for p in range(len(tokens))]
        floor = decoder_floor if layer >= SOURCES[-1] else 0
        values = [digest(*values[max(p - WINDOW + 1, floor) : p + 1], *shared[: p + 1]) for p in range(len(tokens))]
        leaving.append(values)
    return list(zip(*leaving, strict=True))


def plain_reply(prompt, max_new_tokens, stop_tokens, decoder_floor, overlap=0):
    """The new tokens, and `plain_states` of every position that was fed."""
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max_new_tokens and not (len(tokens) > len(prompt) and tokens[-1] in stop_tokens):
        tokens.append(int(plain_states(tokens, decoder_floor, overlap)[-1][-1]) % VOCABULARY)
    return tokens[len(prompt) :], plain_states(tokens[:-1], decoder_floor, overlap)


def routed(state):
    return [[int(value) % 997] for value in state]


@dataclass
class Done:
    spans: list
    results: list

    def wait_until_nearly_done(self):
        pass

    def wait(self):
        return self.results


class HashRunner:
    def __init__(self, pools):
        self.history = torch.full((pools.sizes.slots + 1, LOOK_BACK), -1, dtype=torch.int32)
        self.ngram = NgramEmbeddingManager(SimpleNamespace(history=self.history), None, 0)
        self.launched = []
        self._page_size, self._page_table = pools.sizes.page_size, pools.page_table.numpy()
        self._windows, self._groups = (pools.rings[name].fill_(-1).numpy()[..., 0] for name in ("windows", "groups"))
        self._overlap = pools.spec.cone.overlap
        self._paged = {layer: pools.paged[str(layer)].pool.fill_(-1).numpy()[..., 0] for layer in SOURCES}
        self._cursors, self._fed = {}, {}

    def forward(self, batch, _shape):
        self.launched.append(batch := self.ngram.prepare_for_forward(batch))
        cpu, blocks = torch.device("cpu"), self._share_out(batch)
        guesses = [self._guess(span, rows) for span, rows in zip(batch.decodes, blocks, strict=True)]
        decodes = None
        if guesses:
            table = torch.tensor([row for rows, _ in guesses for row in rows], dtype=torch.int32).T
            decodes = DecodeInputs(Rows(table), torch.tensor([each for _, ids in guesses for each in ids]).int())
        if batch.prefills:
            tensors = ForwardBatch.mixed(batch, decodes, VOCABULARY + 1, cpu)
            self.ngram.load_history(tensors.engram_history, batch.prefills)
        else:
            tensors = ForwardBatch.decode(decodes, LAYERS + 1, 0)
        histories = self.history.clone()
        states = self._forward(tensors.input_ids.tolist(), [(s.kept, s.rows.table.T.tolist()) for s in tensors.stages])
        results = [self._accept(span, *guess, states, histories) for span, guess in zip(batch.decodes, guesses)]
        return Done(batch.spans, results + [self._result(span, states) for span in batch.prefills])

    def sample(self, output):
        return output

    def skip_model(self):
        """From now on every token is 0, and no row is computed."""
        self.forward = lambda batch, _: Done(
            batch.spans, [SpanResult([0] * s.draws, [], [], None) for s in batch.spans]
        )

    def _share_out(self, batch):
        left, blocks = batch.drafts, []
        for span in batch.decodes:
            blocks.append(1 + min(left, span.end - span.start - 1))
            left -= blocks[-1] - 1
        assert not left
        return blocks

    def _guess(self, span, count):
        """A verify block's rows and ids. The drafts come from the plain model, but most blocks have a wrong one."""
        slot = span.run.allocation.slot
        start, ids = self._cursors[slot][0], [self._cursors[slot][1]]
        assert start + count <= span.end
        wrong = int(digest(start, ids[0], len(self.launched))) % (count + 1)
        for index in range(1, count):
            right = int(plain_states(self._fed[slot] + ids, overlap=self._overlap)[-1][-1])
            ids.append((right + (index == wrong)) % VOCABULARY)
        return [(start + index, slot, index, count - 1 - index, 0, 0) for index in range(count)], ids

    def _accept(self, span, rows, ids, states, histories):
        """Rows after a wrong draft have written their records, but do not count."""
        slot, tokens, routing = span.run.allocation.slot, [], []
        for (position, *_), fed in zip(rows, ids, strict=True):
            if tokens and fed != tokens[-1]:
                break
            tokens.append(int(states[slot, position][-1]) % VOCABULARY)
            routing.append(routed(states[slot, position]))
            self._cursors[slot] = position + 1, tokens[-1]
        self._fed[slot] += ids[: len(tokens)]
        self.history[slot] = torch.tensor([*histories[slot].tolist(), *ids[: len(tokens)]][-LOOK_BACK:])
        return SpanResult(tokens, [], [], np.array(routing, np.int16) if span.routed else None)

    def _forward(self, ids, stages):
        """(slot, position) -> the values that left each layer, for the rows that reached the last."""
        trails = [[value] for value in self._embed(ids, stages[0][1])]
        for stage, (kept, rows) in enumerate(stages):
            if kept is not None:
                trails = [trails[index] for index in torch.arange(len(trails))[kept].tolist()]
            if stage:
                for trail, value in zip(trails, self._layer(stage - 1, [t[-1] for t in trails], rows), strict=True):
                    trail.append(value)
            if stage in SOURCES:
                self._store(stage, [trail[-1] for trail in trails], rows)
        return {(row[1], row[0]): trail[1:] for row, trail in zip(rows, trails, strict=True) if len(trail) > LAYERS}

    def _embed(self, ids, rows):
        history = self.history.numpy()
        for token, (position, slot, *_) in zip(ids, rows, strict=True):
            recent = [*history[slot].tolist(), token]
            history[slot] = recent[1:]
            yield digest(*recent[-position - 1 :])

    def _store(self, source, values, rows):
        ring = self._groups[SOURCES.index(source)]
        for value, (position, slot, _, _, _, write_from) in zip(values, rows, strict=True):
            ring[slot, position % ring.shape[1]] = value
            if position >= write_from:
                group = ring[slot].take(range(max(position - self._overlap, 0), position + 1), mode="wrap")
                page, row = divmod(position, self._page_size)
                self._paged[source][self._page_table[slot, page], row] = digest(*group.tolist())

    def _layer(self, layer, values, rows):
        ring = self._windows[layer]
        source = max((source for source in SOURCES if source <= layer), default=None)
        outputs = []
        for index, (position, slot, before, _, floor, _) in enumerate(rows):
            backs = range(min(WINDOW - 1, position - floor), -1, -1)
            window = [
                values[index - b] if b <= before else ring[slot, (position - b) % ring.shape[1]].item() for b in backs
            ]
            shared = self._paged[source][self._page_table[slot]].ravel()[: position + 1].tolist() if source else []
            outputs.append(digest(*window, *shared))
        for value, (position, slot, *_) in zip(values, rows, strict=True):
            ring[slot, position % ring.shape[1]] = value
        return outputs

    def _result(self, span, states):
        slot, token = span.run.allocation.slot, None
        if span.draws:
            token = int(states[slot, span.end - 1][-1]) % VOCABULARY
            self._cursors[slot], self._fed[slot] = (span.end, token), span.req.tokens[: span.end].tolist()
        scores = [TokenLogprobs(states[slot, position][-1], [], [], []) for position in span.scored]
        routing = (
            np.array([routed(states[slot, position]) for position in span.routed], np.int16) if span.routed else None
        )
        return SpanResult(
            [token] * (token is not None), [], scores, routing, finite=token is None or NAN_TOKEN not in span.req.tokens
        )
