"""DeepSeek-V4.1's `vision_config`, under its published field names."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(gt=0)]


class VisionConfig(Struct, frozen=True, kw_only=True):
    num_hidden_layers: Count
    hidden_size: Count
    num_attention_heads: Count
    intermediate_size: Count
    rope_theta: float
    patch_size: Count
    downsample_ratio: Count  # patches along the side of a cell, which becomes one token
    max_image_tokens: Annotated[int, Meta(ge=4)]
    min_pixels: Annotated[int, Meta(ge=0)]
    max_wh_ratio: None = None  # only the published value is implemented

    def __post_init__(self) -> None:
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("a vision head's width must be a multiple of 4")

    @property
    def cell(self) -> int:
        """In pixels."""
        return self.patch_size * self.downsample_ratio

    def span_length(self, width: int, height: int) -> int:
        """The tokens of a canvas: a start, rows of cells that each end in a newline, and an end."""
        return -(-height // self.cell) * (-(-width // self.cell) + 1) + 2
