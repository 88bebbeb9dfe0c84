"""Decoding an image file and fitting it to the canvas that the vision tower sees."""

import contextlib
import hashlib
import io
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import PIL.ImageOps

from sgl_engram.configs.ranks import Share
from sgl_engram.configs.vision import VisionConfig
from sgl_engram.multimodal.errors import ImageError
from sgl_engram.protocol.messages import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 64_000_000
_GREY = (127, 127, 127)
_BACKGROUND = (253, 253, 253)  # behind transparent pixels, as in deepseek-recipe
_BANDS, _MIN_BANDED_SIDE = 6, 512
_resizers = ThreadPoolExecutor(_BANDS, "sgl-engram-resize")

PIL.Image.init()  # or the first image would wait for every plugin to be imported


def canvas_size(width: int, height: int, config: VisionConfig) -> tuple[int, int]:
    patch, cell, cells = config.patch_size, config.cell, config.max_image_tokens - 2
    if width * height < config.min_pixels:
        growth = math.sqrt(config.min_pixels / (width * height))
        width, height = int(width * growth), int(height * growth)
    rounded = math.ceil(width / patch) * patch, math.ceil(height / patch) * patch
    if config.span_length(*rounded) <= config.max_image_tokens:
        return rounded
    across = math.sqrt(cells / (height / width) + 0.25) - 0.5
    down = across * (height / width)
    if across < 1:
        return cell, cells // 2 * cell
    if down < 1:
        return (cells - 1) * cell, cell
    shrink = min(math.floor(across) * cell / width, math.floor(down) * cell / height)
    return math.floor(width * shrink / patch) * patch, math.floor(height * shrink / patch) * patch


def fitted_size(width: int, height: int, canvas: tuple[int, int]) -> tuple[int, int]:
    """The largest size inside the canvas at the image's own aspect ratio."""
    if width / height > canvas[0] / canvas[1]:
        return canvas[0], max(1, round(height / width * canvas[0]))
    return max(1, round(width / height * canvas[1])), canvas[1]


def prepare_image(data: bytes, config: VisionConfig) -> Image:
    """The image in a file's bytes, as if it began the prompt. Of an animation, the first frame."""
    picture = _decode(data)
    width, height = size = canvas_size(*picture.size, config)
    fitted = resize(picture, fitted_size(*picture.size, size))
    canvas = PIL.Image.new("RGB", size, _GREY)
    canvas.paste(fitted, (round((width - fitted.width) / 2), round((height - fitted.height) / 2)))
    pixels = canvas.tobytes()
    digest = hashlib.sha256(f"{width}x{height}".encode())
    digest.update(pixels)
    return Image(0, config.span_length(width, height), digest.digest(), height, width, pixels)


def resize(picture: PIL.Image.Image, size: tuple[int, int]) -> PIL.Image.Image:
    """Pillow's bicubic filter. That resizes each row and then each column, so threads can share out both passes."""
    columns_first = picture.height - size[1] > max(2 * (picture.width - size[0]), 0)  # as newer Pillows then have it
    if columns_first or min(*picture.size, *size) < _MIN_BANDED_SIDE:
        return picture.resize(size, PIL.Image.Resampling.BICUBIC)
    return _resize_one_way(_resize_one_way(picture, (size[0], picture.height)), size)


def _resize_one_way(picture: PIL.Image.Image, size: tuple[int, int]) -> PIL.Image.Image:
    if size == picture.size:
        return picture
    resized, across = PIL.Image.new(picture.mode, size, None), size[0] != picture.width

    def resize_band(index: int) -> None:
        band = Share(index, _BANDS).of(picture.height if across else picture.width)
        box = (0, band.start, picture.width, band.stop) if across else (band.start, 0, band.stop, picture.height)
        band_size = (size[0], len(band)) if across else (len(band), size[1])
        resized.paste(picture.crop(box).resize(band_size, PIL.Image.Resampling.BICUBIC), box[:2])

    list(_resizers.map(resize_band, range(_BANDS)))
    return resized


def _decode(data: bytes) -> PIL.Image.Image:
    try:
        with PIL.Image.open(io.BytesIO(data), formats=FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise PIL.Image.DecompressionBombError
            picture.load()
            with contextlib.suppress(Exception):  # viewers show an image whose EXIF is damaged, too
                PIL.ImageOps.exif_transpose(picture, in_place=True)
            return _to_rgb(picture)
    except PIL.Image.DecompressionBombError:
        raise ImageError(f"An image may have at most {MAX_PIXELS} pixels.") from None
    except PIL.UnidentifiedImageError:
        raise ImageError("An image must be a PNG, JPEG, WebP or GIF file.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ImageError(f"An image is damaged: {error}") from None


def _to_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip rather than scale
        values = np.asarray(picture)
        grey = np.where(values == picture.info.get("transparency"), _BACKGROUND[0], values >> 8)
        picture = PIL.Image.fromarray(grey.astype(np.uint8))
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    background = PIL.Image.new("RGBA", picture.size, _BACKGROUND)
    return PIL.Image.alpha_composite(background, picture.convert("RGBA")).convert("RGB")
