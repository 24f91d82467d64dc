"""Sorts cases into kinds. A measured row vouches only for cases of its own kind."""

from dataclasses import replace
from typing import NamedTuple

from ctaflow.sim.case import Case
from ctaflow.sim.hardware.records import Accuracy, PairAccuracy

LINKED = ("switch", "direct", "pcie")
"""The values of `Kind.link` for a case that runs on several whole GPUs."""
SHARE = "share"
"""The value of `Kind.link` where one GPU runs only its own share of a plan for several GPUs."""

SCOPE_NAMES = {"mlp": "MLPs", "layer": "decoder layers", "model": "whole models"}


class Kind(NamedTuple):
    """The traits that a measured row must share with a case in order to vouch for that case."""

    link: str
    gpu: str
    kernel: str
    strategy: str
    devices: int
    scope: str = "mlp"
    dtype: str = "bf16"

    @property
    def is_decoder(self) -> bool:
        return self.scope != "mlp"

    @property
    def kernel_name(self) -> str:
        if self.kernel == "cublas":
            return "cuBLAS and cuDNN" if self.is_decoder else "cuBLAS"
        return f"{self.kernel} kernel"

    @property
    def place(self) -> str:
        """Names the devices in words, such as "8 H200s with switch links"."""
        gpu = self.gpu.upper().replace("STOCK", "stock")
        partitions = f"{self.devices} partition{'s' if self.devices > 1 else ''} of one {gpu}"
        places = {"none": f"one {gpu}", "partitions": partitions, "host": f"{partitions} through host memory"}
        places[SHARE] = f"one {gpu} that runs its share of {self.devices}"
        return places.get(self.link, f"{self.devices} {gpu}s with {self.link} links")

    def __str__(self) -> str:
        if self.scope == "experts":
            return f"serving engines' experts in {self.dtype.upper()} on {self.place}"
        narrow = f" in {self.dtype.upper()}" if self.dtype != "bf16" else ""
        workloads = f"{SCOPE_NAMES.get(self.scope, self.scope)} under " if self.is_decoder else ""
        return f"{workloads}{self.strategy} ({self.kernel_name}){narrow} on {self.place}"


def kind_of(case: Case) -> Kind:
    """Returns the kind of a case whose settings are all filled in."""
    settings, gpu = case.settings, case.system.gpu.model
    kernel = (settings.kernel or "tuned") if settings.tile else "cublas"
    if settings.strategy == "single" and case.io_in_effect in ("native", "first"):
        case = replace(case, devices=1)  # The other devices stand idle.
    scope, dtype = case.workload.scope, case.workload.dtype
    return Kind(link_of(case), gpu, kernel, str(settings.strategy), case.devices, scope, dtype)


def experts_kind(case: Case) -> Kind:
    """Returns the kind of rows that time the case's experts alone. All strategies use those kernels."""
    return Kind("none", case.system.gpu.model, "grouped", "single", 1, "experts", case.workload.dtype)


def pair_kind(case: Case) -> Kind:
    """Returns the kind of a pair of strategies on the case, with no strategy, kernel or device count."""
    workload = case.workload
    return Kind(link_of(case), case.system.gpu.model, "", "", 0, workload.scope, workload.dtype)


def record_kind(record: Accuracy | PairAccuracy) -> Kind:
    """Returns the kind of the rows whose errors `record` holds."""
    if isinstance(record, PairAccuracy):
        return Kind(record.link, record.gpu, "", "", 0, record.scope, record.dtype)
    return Kind(*(getattr(record, name) for name in Kind._fields))


def link_of(case: Case) -> str:
    """Returns what joins the case's devices, in the words of `Accuracy.link`."""
    if case.as_device is not None:
        return SHARE
    if case.sms is not None:
        return "host" if case.system.link.between_partitions == "host" else "partitions"
    return "none" if case.devices == 1 else case.system.link.topology
