"""The requests of one step, and where each of its rows belongs.

A step packs the new tokens of its requests into rows, one request after another. A row's *position* counts
from its request's first token, so it includes the tokens that the KV cache already holds. Nodes only know
positions, and operations only know rows. A Batch translates between the two.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ctaflow.sim.arrays import Quantity, larger, smaller
from ctaflow.sim.geometry import Span


class Segment(NamedTuple):
    """The same positions of some consecutive requests."""

    requests: Quantity
    positions: Span


class Batch(NamedTuple):
    """Equal requests that arrive together. The analytical model may hold an array of lengths in `tokens`."""

    tokens: Quantity
    """The length of each request, with its cached tokens."""
    cached: int = 0
    requests: int = 1

    @property
    def new_tokens(self) -> Quantity:
        """The tokens of each request that the step computes."""
        return self.tokens - self.cached

    @property
    def rows(self) -> Quantity:
        return self.new_tokens * self.requests

    @property
    def all_tokens(self) -> Quantity:
        """The tokens of all requests, with the cached ones."""
        return self.tokens * self.requests

    def segments(self, rows: Span) -> list[Segment]:
        """Cuts rows into the end of one request, some whole requests and the start of another.

        Where the rows lack one of the three, its segment has no requests but still has valid positions.
        """
        if self.requests == 1:
            return [Segment(1, rows.shifted(self.cached))]
        size, offset = self.new_tokens, rows.start % self.new_tokens
        leading = smaller(rows.size, size - offset)
        whole, trailing = divmod(rows.size - leading, size)
        return [
            Segment((leading > 0) * 1, Span(offset, offset + larger(leading, 1)).shifted(self.cached)),
            Segment(whole, Span(self.cached, self.tokens)),
            Segment((trailing > 0) * 1, Span(0, larger(trailing, 1)).shifted(self.cached)),
        ]

    def total(self, amount: Callable[[Span], Quantity], rows: Span) -> Quantity:
        """Adds up an amount that depends on positions, such as attention's FLOP, over some rows."""
        if self.requests == 1:
            return amount(rows.shifted(self.cached))
        return sum(requests * amount(positions) for requests, positions in self.segments(rows))

    def pieces(self, rows: Span) -> Iterator[tuple[int, Span]]:
        """Yields each request that has some of these rows, with the rows that it has."""
        for request in range(*self.requests_in(rows)):
            yield request, rows.overlap(self.rows_of(request))

    def rows_of(self, request: int) -> Span:
        return Span(request * self.new_tokens, (request + 1) * self.new_tokens)

    def requests_in(self, rows: Span) -> Span:
        """Returns the numbers of the requests that have any of these rows."""
        first = rows.start // self.new_tokens
        return Span(first, (rows.stop - 1) // self.new_tokens + 1 if rows.size else first)
