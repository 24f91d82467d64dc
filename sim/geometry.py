"""Ranges of rows and columns."""

from typing import NamedTuple

from ctaflow.sim.arrays import Quantity, ceil_div, larger, smaller


class Span(NamedTuple):
    """The indices from `start` up to, but not including, `stop`. The analytical model holds arrays here."""

    start: Quantity
    stop: Quantity

    @property
    def size(self) -> Quantity:
        return larger(self.stop - self.start, 0)

    def overlap(self, other: "Span") -> "Span":
        return Span(larger(self.start, other.start), smaller(self.stop, other.stop))

    def hull(self, other: "Span") -> "Span":
        return Span(min(self.start, other.start), max(self.stop, other.stop))

    def shifted(self, by: Quantity) -> "Span":
        return Span(self.start + by, self.stop + by)

    def meets(self, other: "Span") -> bool:
        return bool(self.start < other.stop and other.start < self.stop)

    def covers(self, other: "Span") -> bool:
        return bool(self.start <= other.start and other.stop <= self.stop)


class Share(NamedTuple):
    """`length` of `parts` equal parts of the rows, from part `first` on. It holds for any token count."""

    first: int = 0
    parts: int = 1
    length: int = 1

    def rows(self, tokens: Quantity) -> Span:
        """Parts are rounded up, as NCCL needs them equal; the last ones may be short or empty."""
        if self.first < 0:
            return Span(tokens - 1, tokens)
        size = ceil_div(tokens, self.parts)
        return Span(smaller(self.first * size, tokens), smaller((self.first + self.length) * size, tokens))

    @property
    def with_earlier(self) -> "Share":
        """Its own rows, and all before them."""
        length = self.first + self.length
        return ALL_ROWS if length == self.parts else Share(0, self.parts, length)

    @property
    def fraction(self) -> float:
        return self.length / self.parts

    def meets(self, other: "Share") -> bool:
        """Whether they may have rows in common, at some token count."""
        return self.parts != other.parts or -self.length < self.first - other.first < other.length

    def covers(self, other: "Share") -> bool:
        """Whether it has all of the other's rows, at every token count."""
        if self.parts != other.parts:
            return self == ALL_ROWS
        return 0 <= other.first - self.first <= self.length - other.length


ALL_ROWS = Share()
LAST_ROW = Share(-1, 2**30)
