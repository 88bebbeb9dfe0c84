"""Where each n-gram hash lands in the tables."""

import itertools
from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

import numpy as np

from sgl_engram.configs.errors import StartupError

_WITNESSES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)  # enough to decide every n below 2^64
_SEED_PER_LAYER = 10007


@runtime_checkable
class EngramConfig(Protocol):
    """The fields that a family with Engram has in its config."""

    @property
    def engram_layer_ids(self) -> tuple[int, ...]: ...
    @property
    def engram_num_embeddings(self) -> tuple[int, ...]: ...
    @property
    def engram_max_ngram_size(self) -> int: ...
    @property
    def engram_n_heads(self) -> int: ...
    @property
    def engram_vocab_size(self) -> int: ...
    @property
    def engram_compressed_vocab_size(self) -> int: ...
    @property
    def engram_pad_token_id(self) -> int: ...


def is_prime(n: int) -> bool:
    """A deterministic Miller-Rabin test."""
    if n < 2 or any(n % witness == 0 for witness in _WITNESSES):
        return n in _WITNESSES
    twos = ((n - 1) & (1 - n)).bit_length() - 1
    odd = (n - 1) >> twos
    return all(
        pow(witness, odd, n) == 1 or any(pow(witness, odd << i, n) == n - 1 for i in range(twos))
        for witness in _WITNESSES
    )


@dataclass(frozen=True)
class EngramLayout:
    """A layer's table has one column per n-gram size and head, each a prime number of rows long."""

    layer_ids: tuple[int, ...]
    primes: tuple[tuple[int, ...], ...]  # [layers, columns]
    multipliers: tuple[tuple[int, ...], ...]  # [layers, ngram]: odd, and too small for a product to overflow int64

    @classmethod
    def from_config(cls, config: EngramConfig) -> Self:
        ngram, layer_ids = config.engram_max_ngram_size, config.engram_layer_ids
        ascending = filter(is_prime, itertools.count(config.engram_vocab_size))
        primes = tuple(tuple(itertools.islice(ascending, (ngram - 1) * config.engram_n_heads)) for _ in layer_ids)
        if (rows := tuple(map(sum, primes))) != config.engram_num_embeddings:
            raise StartupError(
                f"engram_num_embeddings is {list(config.engram_num_embeddings)}, "
                f"but the primes from engram_vocab_size on add up to {list(rows)}"
            )
        bound = max(1, (2**63 - 1) // config.engram_compressed_vocab_size // 2)
        draws = (np.random.default_rng(_SEED_PER_LAYER * layer).integers(bound, size=ngram) for layer in layer_ids)
        return cls(layer_ids, primes, tuple(tuple((2 * draw + 1).tolist()) for draw in draws))

    @property
    def offsets(self) -> tuple[tuple[int, ...], ...]:
        """[layers, columns]: each column's first row."""
        return tuple((0, *itertools.accumulate(primes[:-1])) for primes in self.primes)
