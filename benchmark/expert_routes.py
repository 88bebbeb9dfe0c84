"""Synthetic routes with the locality that has been published for V4.1-Flash, and what LRU makes of them.

python -m benchmark.expert_routes [FILE.npy]

A random router has no locality, so it cannot judge a cache. These routes are fitted to one published curve of LRU hit
rates (0xBakeer/deepseek-v41-flash-spark, 10,760 tokens). Layers are independent, so they cannot judge prediction.
"""

import sys
from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

PUBLISHED_LRU = {1000: 0.585, 2000: 0.723, 3000: 0.805, 4000: 0.855, 6000: 0.917, 8000: 0.954}  # slots: hit rate
TOKENS, REQUEST_TOKENS = 10_752, 215

Routes = NDArray[np.int16]  # [tokens, layers, top_k]


def routes(tokens: int = TOKENS, layers: int = 40, experts: int = 384, top_k: int = 6, seed: int = 1) -> Routes:
    """Ascending: the top of a sum of Gaussian scores that change at different speeds."""
    rng, position = np.random.default_rng(seed), np.arange(tokens)

    def noise(count: int) -> NDArray[np.float32]:
        return rng.standard_normal((count, experts), dtype=np.float32)

    def drift(time_constant: float) -> NDArray[np.float32]:
        keep, values = np.exp(-1 / time_constant), noise(tokens)
        for t in range(1, tokens):
            values[t] = keep * values[t - 1] + np.sqrt(1 - keep**2) * values[t]
        return values

    def layer() -> NDArray[np.intp]:
        domain = noise(2)[2 * position // tokens]
        request = noise(tokens // REQUEST_TOKENS + 1)[position // REQUEST_TOKENS]
        scores = 1.97 * noise(1) + 1.78 * domain + 1.50 * request + 1.35 * drift(24) + 3.30 * drift(2) + noise(tokens)
        return np.sort(np.argpartition(scores, -top_k)[:, -top_k:])

    return np.stack([layer() for _ in range(layers)], 1).astype(np.int16)


def folded(chosen: Routes, experts: int) -> Routes:
    """Modulo a number of experts, a clash moving on to the next one."""
    rows = (chosen % experts).reshape(-1, chosen.shape[-1]).tolist()
    for row in rows:
        for index in range(len(row)):
            while row[index] in row[:index]:
                row[index] = (row[index] + 1) % experts
    return np.sort(np.array(rows, np.int16)).reshape(chosen.shape)


def lru_misses(chosen: Routes, slots: int) -> list[int]:
    """Of each token, from an empty cache."""
    cache, misses = OrderedDict[int, None](), []
    keys = chosen + (np.arange(chosen.shape[1])[:, None] << 16)
    for token in keys.reshape(len(keys), -1).tolist():
        misses.append(0)
        for key in token:
            misses[-1] += key not in cache
            cache[key] = None
            cache.move_to_end(key)
            if len(cache) > slots:
                cache.popitem(last=False)
    return misses


def distinct(chosen: Routes) -> int:
    """How many experts these tokens reach."""
    return sum(len(np.unique(layer)) for layer in chosen.swapaxes(0, 1))


def main() -> None:
    chosen = routes()
    if sys.argv[1:]:
        np.save(sys.argv[1], chosen)
        return
    for slots, published in PUBLISHED_LRU.items():
        print(f"{slots} slots: {1 - sum(lru_misses(chosen, slots)) / chosen.size:.3f}, published {published}")


if __name__ == "__main__":
    main()
