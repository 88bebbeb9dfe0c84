"""Dropping rows between stages, and keeping rows in fixed buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgl_engram.batch.forward_batch import StageRows

_ALIGNMENT = 16  # bytes, that kernels may assume of their inputs


def select_rows(tensor: Tensor, kept: Tensor | slice) -> Tensor:
    rows = tensor[kept] if isinstance(kept, slice) else tensor.index_select(0, kept)
    return rows.clone() if rows.data_ptr() % _ALIGNMENT else rows


def surviving_rows(entering: Tensor, stages: Sequence[StageRows]) -> Tensor:
    """The entry stage's rows, less those that have been dropped by the last of `stages`."""
    if not (selectors := [stage.kept for stage in stages if stage.kept is not None]):
        return entering
    places = torch.arange(len(entering), device=entering.device)
    for kept in selectors:
        places = places[kept]
    return entering.index_select(0, places)


def put_rows(buffer: Tensor, rows: Tensor) -> Tensor:
    """Copy them to the start of `buffer`, from further down in it if need be, and return that part."""
    place = buffer[: len(rows)]
    if place.data_ptr() == rows.data_ptr():
        return place
    moves_up = place.untyped_storage().data_ptr() == rows.untyped_storage().data_ptr()
    return place.copy_(rows.clone() if moves_up else rows)
