"""The parts that a report is made of. They hold plain text, which the terminal and the page lay out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tone = Literal["plain", "verdict", "note", "warning"]


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Facts:
    """Values beside their labels."""

    values: Mapping[str, str]

    @classmethod
    def nonempty(cls, values: Mapping[str, str]) -> "Facts":
        """Leaves out the labels that have no text."""
        return cls({label: text for label, text in values.items() if text})


@dataclass(frozen=True)
class Column:
    title: str
    kind: Literal["text", "name", "number"] = "number"
    """Only `text` wraps. A `name` takes the colour of the strategy that it names, if any."""
    optional: bool = False
    """Whether a narrow terminal may leave it out. The leftmost goes first."""


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]
    keys: int = 1
    """The first columns, which say what a row is. A terminal that must split the table repeats them."""


@dataclass(frozen=True)
class Code:
    """Text to copy, which is never wrapped."""

    text: str


@dataclass(frozen=True)
class Heading:
    """The text above a figure. A figure travels without its caption, so this says all that it needs."""

    title: str
    subject: str
    """The workload and the system, each on a line of its own."""
    origin: str
    """Whether the numbers are predicted, measured or published."""


@dataclass(frozen=True)
class Chart:
    """A figure that is only drawn when it is wanted, so that printing a report never loads Matplotlib."""

    name: str
    """The stem of its file."""
    caption: str
    draw: Callable[["Figure"], None]
    heading: Heading


Block: TypeAlias = Paragraph | Facts | Table | Code | Chart


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    page_only: bool = False
    """For detail that would bury the answer in a terminal."""
