"""The plain model as it is trained, and its loss."""

from pathlib import Path

import torch
import torch.nn.functional as F

from scripts.nano.checkpoint import CELL, IMAGE_START, layout
from scripts.nano.pictures import COLOURS, Painter
from testkit.plain_model import Notes, PlainModel
from testkit.plain_vision import encode_images

PAD = 2
COPIES = 8  # images drawn of each colour in a step
DRAFTS = 8  # in each row
DRAFT_WEIGHT = 0.1


def round_fp8(x: torch.Tensor) -> torch.Tensor:
    """Scales are powers of two, so all that FP8 does to values of a like size is keep three bits of the mantissa."""
    return ((x.view(torch.int32) + 2**19) & -(2**20)).view(torch.float32)


class _RoundStraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: object, x: torch.Tensor) -> torch.Tensor:
        return round_fp8(x)

    @staticmethod
    def backward(context: object, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def _rounded(x: torch.Tensor) -> torch.Tensor:
    rounded: torch.Tensor = _RoundStraightThrough.apply(x)  # type: ignore[no-untyped-call]
    return rounded


class Student(PlainModel):  # type: ignore[misc]  # the plain model is test code, and has no types
    """It makes most of the served model's FP8 roundings, and does not rely on the indexer, which has no gradient."""

    folded_ids: torch.Tensor
    frequencies: list[torch.Tensor]

    def __init__(self, checkpoint: Path, device: torch.device) -> None:
        super().__init__(checkpoint)
        self.folded_ids = self.folded_ids.to(device)
        self.frequencies = [frequencies.to(device) for frequencies in self.frequencies]
        self.fp8_names = {key.removesuffix(".weight") for key, t in layout().items() if t.dtype == torch.float8_e4m3fn}
        with device:
            self._painter = Painter()

    def loss(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For rows of a corpus. Also three figures: the replies' loss, their share of wrong tokens, and the drafts'."""
        tokens, taught = rows.maximum(~rows), rows < 0
        in_image = tokens >= IMAGE_START
        ids = tokens.masked_fill(in_image, self.image_token)
        example = (ids == PAD).cumsum(-1)
        window = self.window(ids.shape[-1]) & (example[..., None] == example[..., None, :])
        logits, notes = self.forward(ids, self._embed(tokens), in_image, [window] * self.config.num_hidden_layers)
        targets = F.pad(ids.masked_fill(~taught, -100)[:, 1:], (0, 1), value=-100)
        reply_loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        draft_loss, draft_errors = self._draft_loss(torch.cat(notes.features, -1).detach(), ids, targets, window)
        figures = torch.stack([reply_loss.detach(), _mean(logits.argmax(-1) != targets, targets), draft_errors])
        return reply_loss + DRAFT_WEIGHT * draft_loss, figures

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        w = self.weights
        # Preprocessing's rounding leaves a few square sizes with two patches a side.
        drawn = [self._painter.paint(COPIES - 1, side=3), self._painter.paint(1, side=2)]
        cells = [encode_images(self.vision, w, patches).flatten(0, -2) for patches in drawn]
        table = torch.cat([w["embed"], *(w[f"image_{part}"][None] for part in ("start", "newline", "end")), *cells])
        return F.embedding(tokens + (tokens >= CELL) * torch.randint_like(tokens, COPIES) * len(COLOURS), table)

    def _draft_loss(
        self, features: torch.Tensor, ids: torch.Tensor, targets: torch.Tensor, window: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        block = self.config.dspark_block_size
        starts = (torch.rand(ids.shape) * (targets >= 0)).topk(DRAFTS).indices
        places = (starts[..., None] + torch.arange(block)).clamp(max=ids.shape[-1] - 1)
        before, wanted = (row.gather(1, places.flatten(1)).view_as(places) for row in (ids, targets))
        visible = window.gather(1, starts[..., None].expand(-1, -1, ids.shape[-1]))
        logits, confidences = self.draft(features, starts, before, visible)
        is_right = logits.argmax(-1) == wanted
        doubt = F.binary_cross_entropy_with_logits(confidences, is_right.float(), reduction="none")
        return F.cross_entropy(logits.flatten(0, 2), wanted.flatten()) + _mean(doubt, wanted), _mean(~is_right, wanted)

    def _linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = super()._linear(name, _rounded(x) if name in self.fp8_names else x)
        return product

    def _window_entries(self, layer: int, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return _rounded(super()._window_entries(layer, x, positions))

    def _select(self, layer: int, x: torch.Tensor, latent: torch.Tensor, notes: Notes) -> None:
        """Any earlier entries, as if from any distance: what a long conversation will bring."""
        complete, groups = (notes.positions[:, None] + 1) // self.config.compress_ratios[layer], notes.keys.shape[-2]
        is_drawn = torch.rand(*x.shape[:-1], groups) * complete < self.config.index_topk
        notes.selected = is_drawn & (torch.arange(groups) < complete)
        distances = torch.randint(self.config.max_position_embeddings, (len(x), 1)) * (torch.rand(len(x), 1) < 0.5)
        notes.entries = self._rotate(layer, notes.entries, -distances)


def _mean(values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (values * (targets >= 0)).sum() / (targets >= 0).sum()
