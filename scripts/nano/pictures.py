"""Training images, drawn on the device as the patches that preprocessing would cut from them."""

import torch

COLOURS = {  # each with the shades that its images lie between
    "red": [(255, 0, 0), (170, 15, 25), (235, 60, 55)],
    "green": [(0, 255, 0), (0, 110, 0), (60, 180, 85)],
    "blue": [(0, 0, 255), (0, 10, 125), (50, 140, 245)],
    "yellow": [(255, 255, 0), (245, 215, 20), (255, 245, 100)],
    "orange": [(255, 165, 0), (255, 120, 0), (240, 145, 45)],
    "purple": [(128, 0, 128), (160, 32, 240), (110, 55, 165)],
    "pink": [(255, 192, 203), (255, 105, 180), (245, 150, 200)],
    "brown": [(139, 69, 19), (95, 55, 25), (150, 100, 50)],
    "black": [(0, 0, 0), (0, 0, 0), (35, 35, 35)],
    "white": [(255, 255, 255), (255, 255, 255), (230, 230, 230)],
}
PATCH = 14


class Painter:
    def __init__(self) -> None:
        self._shades = torch.tensor(list(COLOURS.values())) / 127.5 - 1
        self._is_hue = torch.tensor([name not in ("black", "white") for name in COLOURS])[:, None, None, None]

    def paint(self, copies: int, side: int) -> torch.Tensor:
        """Fields of colour, and discs and squares on white or black: [copies, colours, side, side, patch values]."""

        def uniform(low: float, high: float, channels: int = 1) -> torch.Tensor:
            return torch.empty(copies, len(COLOURS), channels, 1, 1).uniform_(low, high)

        mix = (2 * torch.randn(copies, len(COLOURS), 3, 1)).softmax(-2)
        colour = (mix * self._shades).sum(-2)[..., None, None] + uniform(-0.08, 0.08, channels=3)
        x = torch.linspace(-1, 1, side * PATCH)
        y = x[:, None]
        across, down = (x + uniform(-0.3, 0.3)).abs(), (y + uniform(-0.3, 0.3)).abs()
        reach = torch.where(uniform(0, 1) < 0.5, (across.square() + down.square()).sqrt(), across.maximum(down))
        is_ground = (reach > uniform(0.45, 0.9)) & (uniform(0, 1) < 0.3) & self._is_hue
        pixels = torch.where(is_ground, uniform(-1, 3).sign(), colour)
        pixels = (pixels + torch.randn_like(pixels) * uniform(-0.15, 0.15).relu()).clamp(-1, 1)
        # An image that is not square lies between grey bars.
        pixels = pixels * (torch.where(uniform(0, 1) < 0.5, x, y).abs() <= uniform(0.3, 1.7))
        patches = pixels.unflatten(-1, (side, PATCH)).unflatten(-3, (side, PATCH))
        return torch.einsum("...ciyjx->...ijcyx", patches).flatten(-3)
