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
    """A list of values, each beside its label."""

    values: Mapping[str, str]

    @classmethod
    def nonempty(cls, values: Mapping[str, str]) -> "Facts":
        """Returns the facts without the labels whose text is empty."""
        return cls({label: text for label, text in values.items() if text})


@dataclass(frozen=True)
class Column:
    title: str
    kind: Literal["text", "name", "number"] = "number"
    """Only a `text` column wraps. A `name` cell takes the colour of the strategy that it names, if any."""
    optional: bool = False
    """Whether a narrow terminal may leave the column out. The leftmost optional column goes first."""


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]
    keys: int = 1
    """How many leading columns identify a row. A terminal that splits the table repeats them."""


@dataclass(frozen=True)
class Code:
    """Text to copy, which is never wrapped."""

    text: str


@dataclass(frozen=True)
class Heading:
    """The text above a figure. A figure is pasted without its caption, so this must stand alone."""

    title: str
    subject: str
    """The workload and the system, each on a line of its own."""
    origin: str
    """Whether the numbers are predicted, measured or published."""


@dataclass(frozen=True)
class Chart:
    """A figure that is only drawn when it is wanted, so that printing a report never loads Matplotlib."""

    name: str
    """The name of the figure's file, without its extension."""
    caption: str
    draw: Callable[["Figure"], None]
    heading: Heading


Block: TypeAlias = Paragraph | Facts | Table | Code | Chart


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    page_only: bool = False
    """Whether only the HTML page shows the section, as its detail would bury the answer in a terminal."""
