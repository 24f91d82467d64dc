"""The errors that ctaflow raises on purpose, and the checks that word them."""

import difflib
from collections.abc import Iterable
from numbers import Integral


class CtaflowError(Exception):
    """A failure whose message is written for the user."""


class InputError(CtaflowError, ValueError):
    """A value, a file or a combination of them that cannot be used."""


class LimitError(InputError):
    """A valid request that is past one of the limits in `limits`."""


class StallError(CtaflowError):
    """A simulated or real run that stopped with work undone."""


class HardwareError(CtaflowError):
    """A GPU, a link, a library or memory that a run needs is missing or has failed."""


class GpuFaultError(HardwareError):
    """A GPU failed while it ran a kernel, and this process can't use it again."""


class RankError(HardwareError):
    """The process of one GPU died, or failed in a way that ctaflow did not foresee."""


def is_failed_run(error: CtaflowError) -> bool:
    """Whether a run started and then stalled or faulted, as opposed to one that could not start."""
    return isinstance(error, StallError | GpuFaultError | RankError)


def unknown(what: str, value: object, choices: Iterable[str]) -> InputError:
    """Returns the error for a name that is not among `choices`, with the nearest one as a suggestion."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(value).lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f" Choose from: {', '.join(names)}." if len(names) <= 24 else ""
    return InputError(f"unknown {what} {value!r}.{hint}{listing}")


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Raises the error of `unknown` unless `value` is among `choices`."""
    names = list(choices)
    if value not in names:
        raise unknown(what, value, names)


def check_count(what: str, value: object, limit: int) -> int:
    """Checks for a whole number from 1 to `limit`, and returns it as Python's int, which can't overflow."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{what} must be a whole number of 1 or more, not {value!r}")
    if int(value) > limit:
        raise LimitError(f"{what} is {int(value):,}, past the limit of {limit:,}")
    return int(value)


def store_count(record: object, name: str, limit: int) -> None:
    """Checks a field of a frozen dataclass, and keeps it as Python's int."""
    object.__setattr__(record, name, check_count(name, getattr(record, name), limit))
