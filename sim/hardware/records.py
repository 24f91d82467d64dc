"""What a System remembers of its calibration: the machine, the sizes measured and the errors found."""

from dataclasses import dataclass

EVERY_ROW = "*"
"""Among `MeasuredRange.fitted_rows`, this stands for every row of the fitted shapes."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Where measurements were taken."""

    gpu: str
    gpus: int = 1
    driver: str = ""
    cuda: str = ""
    date: str = ""


@dataclass(frozen=True, kw_only=True)
class Derivation:
    """The mark of a system whose parameters come from other GPUs, wherever no fit of its own gave them."""

    sources: tuple[str, ...]
    """The names of those GPUs."""
    new_sm: bool
    """Whether no measured GPU has an SM of the same architecture and size, which widens the laws' error."""


@dataclass(frozen=True, kw_only=True)
class MeasuredRange:
    """The smallest and the largest sizes among the measured rows, and which of them the fit saw."""

    tokens: tuple[int, int]
    widths: tuple[int, int]
    fitted_shapes: tuple[str, ...] = ()
    fitted_rows: str = ""
    """The checksums of the rows that the fit saw, with spaces between them."""


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """The relative errors on one kind of measured row, from shapes that the fit never saw."""

    gpu: str
    link: str
    """What joins the devices.

    It is `none` for one whole GPU, `partitions` or `host` for SM partitions of one GPU, and `share` for one
    GPU that runs its part of a plan for several. Otherwise it is the links' topology.
    """
    strategy: str
    kernel: str
    """`cublas`, or the kind of our kernel."""
    devices: int
    scope: str = "mlp"
    """The workloads' scope, or `experts` for rows that time experts alone."""
    dtype: str = "bf16"
    rows: int
    mean: float
    worst: float
    band: float
    """The simulator's 90th-percentile error, widened if there are few rows."""
    analytic_band: float
    """The analytical model's 90th-percentile error, widened if there are few rows."""
    sources: tuple[str, ...] = ()
