"""Lark terminals for the numbers within a schema's bounds, with and without an exponent."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from sgl_engram.grammar.errors import GrammarError
from sgl_engram.grammar.schema import Branch

_DIGITS = "(0|[1-9][0-9]*)"
_EXPONENT = r"(-[0-9]{1,3}|\+?([0-2]?[0-9]{1,2}|30[0-7]))"  # a greater one overflows a double
_MANTISSA = r"/[1-9](\.[0-9]+)?/"
# The powers of ten at which Python prints an exponent, and how it spells them.
_SMALL = range(-307, -4), "-(0[5-9]|[1-9][0-9]|[12][0-9][0-9]|30[0-7])"
_LARGE = range(16, 308), r"\+(1[6-9]|[2-9][0-9]|[12][0-9][0-9]|30[0-7])"


class _Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool


class Interval(NamedTuple):
    low: _Bound = _Bound(Decimal("-Infinity"), True)
    high: _Bound = _Bound(Decimal("Infinity"), True)

    @classmethod
    def of(cls, branch: Branch) -> "Interval":
        low, high = cls()
        return cls(max([low, *_bounds(branch, "minimum")]), min([high, *_bounds(branch, "maximum")], key=_tightest))

    def has(self, number: float | Decimal) -> bool:
        value, (low, high) = Decimal(str(number)), self
        at_bound = (value == low.value and low.is_exclusive) or (value == high.value and high.is_exclusive)
        return low.value <= value <= high.value and not at_bound

    def terminal(self, only_integers: bool) -> str | None:
        """None if no number fits."""
        if self == Interval() and not only_integers:
            return rf"/-?{_DIGITS}(\.[0-9]+)?([eE]{_EXPONENT})?/"
        negated = Interval(*(bound._replace(value=bound.value.copy_negate()) for bound in reversed(self)))
        options = [*self._magnitudes(only_integers), *(f'"-" {each}' for each in negated._magnitudes(only_integers))]
        return " | ".join(options) or None

    def _magnitudes(self, only_integers: bool) -> Iterator[str]:
        least, high = max(self.low.value, Decimal(0)), self.high.value
        if only_integers:
            fits = least.is_finite() and any(self.has(math.ceil(least) + step) for step in (0, 1))
        else:
            fits = least < high or self.has(least)
        if not fits:
            return
        yield self._limited(rf"/{_DIGITS}(\.0)?/" if only_integers else rf"/{_DIGITS}(\.[0-9]+)?/", 0)
        for powers, spelling in [_LARGE] if only_integers else [_SMALL, _LARGE]:
            if self._covers(powers[0], powers[-1]):
                yield f"{_MANTISSA} /e{spelling}/"
                continue
            if whole := [re.escape(f"{power:+03}") for power in powers if self._covers(power, power)]:
                yield f"{_MANTISSA} /e({'|'.join(whole)})/"
            for power in {bound.value.adjusted() for bound in self if bound.value > 0}.intersection(powers):
                yield f'{self._limited(_MANTISSA, power)} "e{power:+03}"'

    def _covers(self, first_power: int, last_power: int) -> bool:
        return self.has(Decimal(f"1e{first_power}")) and self.high.value >= Decimal(f"1e{last_power + 1}")

    def _limited(self, numerals: str, power: int) -> str:
        """Those of `numerals` that are within the bounds once multiplied by that power of ten."""
        low, high = self
        limits = [_from(low.value, power, low.is_exclusive)] if low.value >= 0 else []
        limits += ["~" + _from(high.value, power, not high.is_exclusive)] if high.value.is_finite() else []
        return f"({' & '.join([numerals, *limits])})"


def only_integers(branch: Branch) -> bool:
    named = (part.get("type", "number") for part in branch)
    return any("number" not in (names if isinstance(names, list) else [names]) for names in named)


def _bounds(branch: Branch, name: str) -> Iterator[_Bound]:
    for part in branch:
        inclusive, exclusive = part.get(name), part.get(f"exclusive{name.title()}")
        # In draft 4, `exclusiveMinimum: true` makes `minimum` exclusive.
        given = [(inclusive, exclusive)] if isinstance(exclusive, bool) else [(inclusive, False), (exclusive, True)]
        for value, is_exclusive in given:
            if type(value) in (int, float) and value == value:
                yield _Bound(Decimal(str(value)), is_exclusive)
            elif value is not None:
                raise GrammarError(f"a `{name}` cannot be {str(value)[:100]!r}")


def _tightest(high: _Bound) -> tuple[Decimal, bool]:
    return high.value, not high.is_exclusive


def _from(value: Decimal, power: int, is_exclusive: bool) -> str:
    """The numerals from `value` / 10**`power` up. Those with as many digits before the point compare as texts."""
    text = f"{value.scaleb(-power) if power else value.copy_abs():f}"
    width, own = len(text.partition(".")[0]), text.rstrip("0.")
    above = [f"{re.escape(own[:at])}[{int(digit) + 1}-9].*" for at, digit in enumerate(own) if digit not in ".9"]
    same = re.escape(own) + (".*[1-9].*" if is_exclusive else ".*")
    return rf"(/[0-9]{{{width + 1}}}.*/ | /[0-9]{{{width}}}(\..*)?/ & /{'|'.join([*above, same])}/)"
