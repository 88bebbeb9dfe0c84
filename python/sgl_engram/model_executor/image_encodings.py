"""Putting images' embeddings into a batch, and keeping the latest ones."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sgl_engram.batch.schedule_batch import Span
from sgl_engram.protocol.messages import Image
from sgl_kernel_ext.transfer import upload

CACHED_IMAGE_ROWS = 16384


class ImageEncodings:
    """A request keeps its pixels, so an encoding that has been dropped can always be made again."""

    def __init__(self, encode: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self._encode, self._device = encode, device
        self._cached: OrderedDict[bytes, Tensor] = OrderedDict()
        self._rows = 0

    def overlay(self, embedded: Tensor, spans: Sequence[Span], row: int = 0) -> None:
        """Replace the rows of `embedded` [rows, hidden] that lie in images. A span may cover any part of one.

        The spans follow each other from `row` on, and may begin before `embedded` or end after it.
        """
        for span in spans:
            start, stop = span.start + max(-row, 0), min(span.end, span.start + len(embedded) - row)
            for image in span.req.images:
                first, end = max(image.start, start), min(image.start + image.length, stop)
                if first < end:
                    rows = self._encoding(image)[first - image.start : end - image.start]
                    embedded[row + first - span.start : row + end - span.start] = rows
            row += span.end - span.start

    def clear(self) -> None:
        self._cached.clear()
        self._rows = 0

    def _encoding(self, image: Image) -> Tensor:
        if image.digest not in self._cached:
            while self._cached and self._rows + image.length > CACHED_IMAGE_ROWS:
                self._rows -= len(self._cached.popitem(last=False)[1])
            pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
            self._cached[image.digest] = self._encode(upload(pixels, torch.uint8, self._device))
            self._rows += len(self._cached[image.digest])
        self._cached.move_to_end(image.digest)
        return self._cached[image.digest]
