"""Refuses a column that isn't read but seems to give what a case then took from a default or an option.

No list of aliases is complete, so this goes by the words in a column's name and by the value in its cell.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from ctaflow.sim.case import Case
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.tables import OWN_PREFIX


@dataclass(frozen=True)
class Resemblance:
    """How to tell that a column of the user's may be meant as one of ours."""

    column: str
    words: str
    """A pattern for one word of the user's column's name."""
    harmless: Callable[[Case, object], bool] = lambda case, value: False
    """Whether a cell's value agrees with the case, so that nothing is lost by not reading it."""
    cell: str = r"\d[\d.,' ]*[km%]?( ?[-/x] ?\d+k?)?( ?[a-z]+)?"
    """A pattern for a cell that could be a value of our column."""
    unless: tuple[str, ...] = ()
    """Other columns of ours, or options, that settle the matter when they are given."""


def _is_one_of(*harmless: object) -> Callable[[Case, object], bool]:
    return lambda case, value: value in harmless


def _counts_devices(case: Case, value: object) -> bool:
    return value == case.devices


def _counts_layers(case: Case, value: object) -> bool:
    """Under the scope mlp, a count of layers beside a model only describes that model."""
    workload = case.workload
    if workload.decoder:
        return value in (workload.blocks, len(workload.decoder.layers))
    return workload.model is not None or value == len(workload.layers)


def _holds_the_prompt(case: Case, value: object) -> bool:
    return isinstance(value, int) and not 0 < value < case.workload.tokens


def _is_no_round_length(case: Case, value: object) -> bool:
    is_round = isinstance(value, int) and value >= 128 and (value % 128 == 0 or value % 500 == 0)
    return not is_round or value == case.workload.tokens


_NOT_TP = "[pcde]p|dpa|parallel(ism)?"
_RESEMBLANCES = (
    Resemblance("cached", "prefix|cached?|past|hit|reused?", _is_one_of(0)),
    Resemblance("requests", "batch(size)?|bs|conc|concurren(cy|t)|prompts|requests|reqs|seqs", _is_one_of(1)),
    Resemblance("chunk_rows", "chunk(s|ed|size)?|batched|microbatch|ubatch", _holds_the_prompt),
    Resemblance("groups", "groups?"),
    Resemblance("strategy", _NOT_TP, _is_one_of(0, 1)),
    Resemblance("strategy", f"{_NOT_TP}|layout|config", cell=r"true|yes|on|.*[tpdec]p ?\d.*"),
    Resemblance(
        "devices", "n?gpus?|devices?|cards?|chips?|accelerators?|ranks|nproc|world|tp", _counts_devices
    ),
    Resemblance("devices", "n?nodes"),
    Resemblance(
        "tokens",
        "isl|(seq)?len|length|tok(en)?s?|seq(uence)?|ctx|context|prompt|input|prefill|rows|m",
        lambda case, value: value == case.workload.tokens,
    ),
    Resemblance("blocks", "n?layers|blocks|depth", _counts_layers),
    Resemblance("dims", "hidden|intermediate|ffn?|dim|width|embd|k", unless=("model",)),
    Resemblance(
        "dtype",
        "d?type|precision|prec|quant|gemm|format",
        lambda case, value: value == case.workload.dtype,
        cell=r"(nv|mx)?(b?fp?|b?float|int)\d+\w*|w\d+a\d+",
    ),
    Resemblance("activation", "act", cell="(swi|ge)glu|[gr]elu|silu", unless=("model",)),
    Resemblance("model", "model|llm", cell=r".*\d.*", unless=("dims",)),
    Resemblance("system", "preset|profile|machine|node|device|platform", cell=r".*([abhl]\d{2,3}|\.toml).*"),
)

_ANY_LENGTH = Resemblance("tokens", "", _is_no_round_length, unless=("--tokens",))
"""A column whose name tells us nothing, such as `S` or `Länge`, may still hold the prompts' lengths."""

_NO_SIZE = re.compile(
    r"\b(out(put)?|osl|gen(erated)?|decode|completion|[mnμu]s|(?<= )s|sec(onds?)?|time|latency|ttft|tpot"
    r"|throughput|tput|tps|util(i[sz]ation)?|mem(ory)?|[kmg]i?b|bytes|power|w|watts|temp|clock|[mg]hz"
    r"|cost|price|hours?|id|index|max model len|kv.*(d?type|quant))\b"
)
"""The words that mark a column as a result, or as about something other than a prefill's size."""


_INPUT_AND_OUTPUT = re.compile(r"\b(isl|in(put)?|prompt)\b.* (osl|out(put)?)\b")


def resemblances(columns: Iterable[str]) -> dict[str, list[Resemblance]]:
    """Maps each of these unread columns to the columns of ours that it may be meant as."""
    found = {}
    for column in columns:
        words = re.findall(r"[^\W\d_]+", values.tidy(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column[:80])))
        if _INPUT_AND_OUTPUT.search(" ".join(words)):  # One column, such as `ISL/OSL`, has both lengths.
            found[column] = [Resemblance("tokens", "", cell=r"\d.*")]
        elif not _NO_SIZE.search(" ".join(words)):
            alike = [each for each in _RESEMBLANCES if any(re.fullmatch(each.words, word) for word in words)]
            found[column] = alike or [_ANY_LENGTH]
    return found


def check_unread(
    cells: Mapping[str, str], suspects: Mapping[str, list[Resemblance]], stated: Collection[str], case: Case
) -> None:
    """Refuses a row if a suspect column seems to give a column of ours that isn't among those `stated`."""
    for column, candidates in suspects.items():
        cell = values.tidy(cells[column])[:80]
        for like in candidates:
            is_open = not any(name in stated for name in (like.column, *like.unless))
            if is_open and re.fullmatch(like.cell, cell) and not like.harmless(case, _value(cell)):
                raise InputError(
                    f"the column {column!r} isn't read, but seems to give the row's {like.column}. "
                    f"Did you mean {like.column!r}? To keep it as a label, call it {OWN_PREFIX + column!r}"
                )


def _value(cell: str) -> object:
    try:
        return values.integer("a cell", cell.removesuffix("%"))
    except InputError:
        return cell
