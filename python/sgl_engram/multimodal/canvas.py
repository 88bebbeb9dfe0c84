"""Decoding an image file and fitting it to the canvas that the vision tower sees."""

import contextlib
import hashlib
import io
import math

import numpy as np
import PIL.Image
import PIL.ImageOps

from sgl_engram.configs.vision import VisionConfig
from sgl_engram.multimodal.errors import ImageError
from sgl_engram.protocol.messages import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 64_000_000
_GREY = (127, 127, 127)
_BACKGROUND = (253, 253, 253)  # behind transparent pixels, as in deepseek-recipe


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
    fitted = picture.resize(fitted_size(*picture.size, size), PIL.Image.Resampling.BICUBIC)
    canvas = PIL.Image.new("RGB", size, _GREY)
    canvas.paste(fitted, (round((width - fitted.width) / 2), round((height - fitted.height) / 2)))
    pixels = canvas.tobytes()
    digest = hashlib.sha256(f"{width}x{height}".encode() + pixels).digest()
    return Image(0, config.span_length(width, height), digest, height, width, pixels)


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
        return picture.convert("RGB")
    background = PIL.Image.new("RGBA", picture.size, _BACKGROUND)
    return PIL.Image.alpha_composite(background, picture.convert("RGBA")).convert("RGB")
