"""A System: the hardware, as data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from ctaflow.sim.errors import unknown
from ctaflow.sim.hardware.attention import DeltaRuleCosts, SparseAttentionCosts
from ctaflow.sim.hardware.experts import Exchange, GroupedGemm
from ctaflow.sim.hardware.gpu import Gpu
from ctaflow.sim.hardware.kernels import TUNED, AttentionKernel, GemmKernel, SharedGemmCosts
from ctaflow.sim.hardware.launch import Launches
from ctaflow.sim.hardware.libraries import Collectives, CublasCosts, CudnnCosts
from ctaflow.sim.hardware.link import Link
from ctaflow.sim.hardware.narrow import Narrow
from ctaflow.sim.hardware.node import GpuNode
from ctaflow.sim.hardware.parameters import Provenance, Spec
from ctaflow.sim.hardware.power import Power
from ctaflow.sim.hardware.protocol import Protocol
from ctaflow.sim.hardware.records import (
    Accuracy,
    Correlation,
    Derivation,
    Machine,
    MeasuredRange,
    PairAccuracy,
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class System:
    """A machine's parameters, in sections. A parameter's key is `section.name`, such as `gpu.sms`."""

    name: str
    description: str = ""
    profile: str | None = None
    """The preset or the file that the system was read from."""

    gpu: Gpu = field(default_factory=Gpu)
    power: Power = field(default_factory=Power)
    node: GpuNode = field(default_factory=GpuNode)
    link: Link = field(default_factory=Link)
    launch: Launches = field(default_factory=Launches)
    protocol: Protocol = field(default_factory=Protocol)
    gemm: SharedGemmCosts = field(default_factory=SharedGemmCosts)
    tuned: GemmKernel = TUNED
    plain: GemmKernel = field(default_factory=GemmKernel)
    attention: AttentionKernel = field(default_factory=AttentionKernel)
    cudnn: CudnnCosts = field(default_factory=CudnnCosts)
    cublas: CublasCosts = field(default_factory=CublasCosts)
    collectives: Collectives = field(default_factory=Collectives)
    narrow: Narrow = field(default_factory=Narrow)
    grouped_gemm: GroupedGemm = field(default_factory=GroupedGemm)
    exchange: Exchange = field(default_factory=Exchange)
    delta_rule: DeltaRuleCosts = field(default_factory=DeltaRuleCosts)
    sparse_attention: SparseAttentionCosts = field(default_factory=SparseAttentionCosts)

    provenance: Mapping[str, Provenance] = field(default_factory=dict)
    """Where each parameter's value came from, by key. A parameter that isn't here is assumed."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """What the user changed after the profile was read."""
    notes: tuple[str, ...] = ()
    derivation: Derivation | None = None
    machines: tuple[Machine, ...] = field(default=(), repr=False)
    """Where the measurements behind the fit were taken."""
    measured: MeasuredRange | None = field(default=None, repr=False)
    validation: tuple[Accuracy, ...] = field(default=(), repr=False)
    pair_validation: tuple[PairAccuracy, ...] = field(default=(), repr=False)
    correlations: tuple[Correlation, ...] = field(default=(), repr=False)
    validated_values: str = field(default="", repr=False)
    """Every parameter as `key=value` at the time of `validation`, so that a later edit can be detected."""

    def __repr__(self) -> str:
        return f"<System {self.name}{f' with {dict(self.overrides)}' if self.overrides else ''}>"

    def specs(self) -> Iterator[tuple[str, Spec]]:
        """Yields every parameter's key, with its unit, description and range."""
        for section in fields(self):
            kind: type = type(getattr(self, section.name))
            yield from _specs_of(section.name, kind)

    def __getitem__(self, key: str) -> Any:
        section, name = self._locate(key)
        return getattr(getattr(self, section), name)

    def origin_of(self, key: str) -> Provenance:
        return self.provenance.get(key, Provenance())

    @property
    def is_measured(self) -> bool:
        """Whether the system was fitted to kernels that were timed on its own model of GPU."""
        return any(record.gpu == self.gpu.model for record in self.validation)

    def varied(self, values: Mapping[str, Any]) -> "System":
        """Returns a copy with other values, which are neither checked nor recorded as overrides.

        A value may be an array, which the analytical model evaluates for all its entries at once.
        """
        sections: dict[str, dict[str, Any]] = {}
        for key, value in values.items():
            section, name = self._locate(key)
            sections.setdefault(section, {})[name] = value
        return replace(self, **{name: replace(getattr(self, name), **own) for name, own in sections.items()})

    def arrays(self) -> dict[str, Any]:
        """Returns the parameters whose values are arrays, by key."""
        return {
            f"{section}.{name}": value
            for section, values in vars(self).items()
            for name, value in getattr(values, "__dict__", {}).items()
            if isinstance(value, np.ndarray)
        }

    def _locate(self, key: str) -> tuple[str, str]:
        section, _, name = key.partition(".")
        if name not in getattr(getattr(self, section, None), "__dataclass_fields__", ()):
            raise unknown("parameter", key, dict(self.specs()))
        return section, name


@cache
def _specs_of(section: str, kind: Any) -> list[tuple[str, Spec]]:
    """Returns the key and the Spec of each parameter of a section, or none if the field is no section."""
    items = fields(kind) if is_dataclass(kind) else ()
    return [(f"{section}.{item.name}", item.metadata["spec"]) for item in items if "spec" in item.metadata]
