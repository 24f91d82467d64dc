"""Ranges of rows and columns."""

from itertools import pairwise
from typing import NamedTuple

from ctaflow.sim.arrays import Quantity, ceil_div, larger, smaller

_SINGLE_ROWS = 2**30
"""A step has fewer rows than this, so a Share with this many parts has one row in each part."""


class Span(NamedTuple):
    """The indices from `start` up to, but not including, `stop`. The analytical model holds arrays here."""

    start: Quantity
    stop: Quantity

    @property
    def size(self) -> Quantity:
        size = self.stop - self.start
        return size if type(size) is int and size > 0 else larger(size, 0)

    def overlap(self, other: "Span") -> "Span":
        return Span(larger(self.start, other.start), smaller(self.stop, other.stop))

    def hull(self, other: "Span") -> "Span":
        """Returns the smallest Span that covers both."""
        return Span(min(self.start, other.start), max(self.stop, other.stop))

    def shifted(self, by: Quantity) -> "Span":
        return Span(self.start + by, self.stop + by)

    def meets(self, other: "Span") -> bool:
        return bool(self.start < other.stop and other.start < self.stop)

    def covers(self, other: "Span") -> bool:
        return bool(self.start <= other.start and other.stop <= self.stop)


class Share(NamedTuple):
    """Some of a step's rows, stated so that it holds for any number of them.

    The rows are cut into `parts`, and the share has `length` of those, starting with part `first`.
    """

    first: int = 0
    parts: int = 1
    length: int = 1
    rounds_up: bool = True
    """Whether all parts are rounded up to one size, as NCCL needs. The last may then be short or empty.

    Otherwise each edge is rounded by itself, so that edges can fall on the ends of requests.
    """

    def rows(self, count: Quantity) -> Span:
        """Returns the share's rows in a step that has `count` rows."""
        if self.first < 0:
            return Span(count + self.first, count + self.stop)
        if not self.rounds_up:
            return Span(count * self.first // self.parts, count * self.stop // self.parts)
        size = ceil_div(count, self.parts)
        return Span(smaller(self.first * size, count), smaller(self.stop * size, count))

    @property
    def stop(self) -> int:
        return self.first + self.length

    @property
    def fraction(self) -> float:
        return self.length / self.parts

    def between(self, first: int, stop: int) -> "Share":
        """Returns the share of parts `first` up to `stop`, with the rows cut as they are for this one."""
        return ALL_ROWS if stop - first == self.parts else self._replace(first=first, length=stop - first)

    def pieces(self, count: int) -> tuple["Share", ...]:
        """Cuts the share into about equal pieces. Unless it is `ALL_ROWS`, it needs `count` parts or more."""
        if self == ALL_ROWS:
            return tuple(Share(index, count) for index in range(count))
        edges = (self.first + self.length * index // count for index in range(count + 1))
        return tuple(self.between(*pair) for pair in pairwise(edges))

    def overlap(self, other: "Share") -> "Share":
        """Returns the common rows of two shares that meet. If they are cut differently, one stands in.

        That is this share if `other` covers it, and otherwise `other`.
        """
        if other.covers(self):
            return self
        if not self._is_cut_like(other):
            return other
        return self.between(max(self.first, other.first), min(self.stop, other.stop))

    def meets(self, other: "Share") -> bool:
        """Whether the two shares have rows in common, for some number of rows."""
        return -self.length < self.first - other.first < other.length or not self._is_cut_like(other)

    def covers(self, other: "Share") -> bool:
        """Whether this share is known to hold all of the other's rows, whatever the step's row count.

        Shares that cut the rows differently are not compared, so only `ALL_ROWS` covers them.
        """
        if self is ALL_ROWS or not self._is_cut_like(other):
            return self == ALL_ROWS
        return 0 <= other.first - self.first <= self.length - other.length

    def _is_cut_like(self, other: "Share") -> bool:
        return self.parts == other.parts and self.rounds_up == other.rounds_up


ALL_ROWS = Share()

STRIPE_PERIOD = 128
"""Stripes repeat after this many rows, which is the height of the tiles that are cut into them."""


class Stripe(NamedTuple):
    """The same few rows out of every `STRIPE_PERIOD`: those of part `number`, out of `parts` equal ones."""

    number: int = 0
    parts: int = 1

    @property
    def height(self) -> int:
        return STRIPE_PERIOD // self.parts

    @property
    def rows(self) -> Span:
        """The stripe's rows within each period."""
        return Span(0, self.height).shifted(self.number * self.height)

    def meets(self, other: "Stripe") -> bool:
        return self == other or self.rows.meets(other.rows)

    def covers(self, other: "Stripe") -> bool:
        return self == other or self.rows.covers(other.rows)

    def packed(self, rows: Span) -> Span:
        """Returns where the periods that hold these rows lie, in a buffer that has only this stripe."""
        if self.parts == 1:
            return rows
        periods = rows.start // STRIPE_PERIOD, ceil_div(rows.stop, STRIPE_PERIOD)
        return Span(*(period * self.height for period in periods))


UNSTRIPED = Stripe()


def last_tokens(requests: Span, count: int) -> Share:
    """Returns the rows of a tensor that has one row for each request, such as the logits.

    Such a tensor uses the step's last `count` rows, one for each of its `count` requests in order. For a lone
    request that is the very row of its last token.
    """
    return Share(requests.start - count, _SINGLE_ROWS, requests.size)
