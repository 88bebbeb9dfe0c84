"""Reading a prompt's images, and making room for them among its ids."""

import hashlib
import time
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.errors import ContextOverflowError, RequestError
from sgl_engram.frontend.lru import SharedLru
from sgl_engram.frontend.requests import ImageInput
from sgl_engram.multimodal.canvas import prepare_image
from sgl_engram.multimodal.errors import ImageError
from sgl_engram.multimodal.sources import ImageSources
from sgl_engram.protocol.messages import Image
from sgl_engram.protocol.token_ids import TokenIds

MAX_IMAGES = 256  # of one prompt
MAX_PIXEL_BYTES = 2**30  # of one request; each of its samples takes a copy to the scheduler
READ_SECONDS = 60  # for all the images of one request
STORE_BYTES = 2**29


class PromptImages:
    """Its methods are slow, and may run on any thread."""

    def __init__(self, args: ServerArgs, config: ModelConfig) -> None:
        self._config = config
        self._sources = ImageSources.from_args(args)
        self._uploads = SharedLru(STORE_BYTES, _size)  # by scope and uuid
        self._decoded = SharedLru(STORE_BYTES, _size)  # by scope and digest: a chat sends its images again every turn

    def place(
        self, ids: TokenIds, inputs: Sequence[str | ImageInput], scope: str, began: float
    ) -> tuple[TokenIds, list[Image]]:
        """`ids` with each placeholder grown to its image's span, and the images. `began` is when the request did."""
        if not inputs:
            return ids, []
        if self._config.vision is None:
            raise RequestError("This server takes no images: the model has no vision tower, or --language-only is set.")
        if len(inputs) > MAX_IMAGES:
            raise RequestError(f"A prompt may have {MAX_IMAGES} images, not {len(inputs)}.")
        places = np.flatnonzero(np.frombuffer(ids.data, np.int32) == self._config.image_token_id).tolist()
        mismatch = RequestError(f"The prompt has {len(places)} image placeholders, but {len(inputs)} images.")
        if len(places) < len(inputs):
            raise mismatch
        images = self._read_all([ImageInput(item) if isinstance(item, str) else item for item in inputs], scope, began)
        if len(places) == len(images):
            return _expanded(ids, places, images)
        if placed := _in_existing_spans(places, images):
            return ids, placed
        raise mismatch

    def _read_all(self, inputs: Sequence[ImageInput], scope: str, began: float) -> list[Image]:
        images: dict[int, Image] = {}
        tokens = pixels = 0
        # Those with data go first, since rendering may have moved a reference in front of its upload.
        for index, item in sorted(enumerate(inputs), key=lambda pair: not pair[1].url):
            if time.monotonic() - began > READ_SECONDS:
                raise RequestError(f"The images of one request must be read within {READ_SECONDS} s.")
            try:
                images[index] = image = self._read(item, scope)
            except ImageError as error:
                raise RequestError(f"Image {index}: {error}") from None
            tokens, pixels = tokens + image.length, pixels + len(image.pixels)
            if tokens > self._config.context_len:
                raise ContextOverflowError("The images alone overflow the context.", tokens, self._config.context_len)
            check_pixels(pixels)
        return [images[index] for index in range(len(inputs))]

    def _read(self, item: ImageInput, scope: str) -> Image:
        assert self._config.vision
        if not item.url and not item.uuid:
            raise ImageError("It has neither data nor a `uuid`.")
        if not item.url:
            if not scope:
                raise ImageError(
                    "A `uuid` without data needs a `cache_salt` or `extra_key`: uploads are kept only under one, "
                    "so that no other client can read or replace them."
                )
            if image := self._uploads.get((scope, item.uuid)):
                return image
            raise ImageError(f"No image is stored with the uuid {item.uuid!r} under this salt and key. Send its data.")
        data = self._sources.read(item.url)
        key = scope, hashlib.sha256(data).digest()
        image = self._decoded.get(key) or prepare_image(data, self._config.vision)
        self._decoded.put(key, image)
        if item.uuid and scope:
            self._uploads.put((scope, item.uuid), image)
        return image


def _size(image: Image) -> int:
    return len(image.pixels)


def check_pixels(size: int) -> None:
    if size > MAX_PIXEL_BYTES:
        raise RequestError(f"The samples of one request may have {MAX_PIXEL_BYTES} bytes of pixels in all.")


def _expanded(ids: TokenIds, places: list[int], images: list[Image]) -> tuple[TokenIds, list[Image]]:
    repeats = np.ones(len(ids), np.int64)
    repeats[places] = [image.length for image in images]
    starts = (repeats.cumsum() - repeats)[places].tolist()
    grown = TokenIds(np.frombuffer(ids.data, np.int32).repeat(repeats).tobytes())
    return grown, [replace(image, start=start) for image, start in zip(images, starts)]


def _in_existing_spans(places: list[int], images: list[Image]) -> list[Image] | None:
    """For ids that an earlier reply has returned, whose spans are at full length already."""
    if len(places) != sum(image.length for image in images):
        return None
    placed, used = [], 0
    for image in images:
        if places[used + image.length - 1] - places[used] != image.length - 1:
            return None
        placed.append(replace(image, start=places[used]))
        used += image.length
    return placed
