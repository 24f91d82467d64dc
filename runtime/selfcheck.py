"""Checks a GEMM kernel against float64, in small pipelines on the first visible GPU.

`launchers/stages/selfcheck.py` runs this module in a process of its own.
"""

import sys

from ctaflow.runtime.launchers.stages.selfcheck import PASSED
from ctaflow.runtime.machine import detect_preset
from ctaflow.runtime.measurement.measuring import measure
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.kernels import shipped_tiles
from ctaflow.sim.inputs.profiles import load_system

WORKLOAD = Workload(8203, (520, 1096, 776), "swiglu", bias=True)
"""Every side ends in a partial tile, the k-blocks outnumber the pipeline stages, and CTAs get many tiles."""


def main() -> None:
    system = load_system(detect_preset())
    for tile in shipped_tiles("blackwell", "tuned"):
        settings = Settings("pipeline", split="layers", tile=tile, band=4, release="band")
        result = measure(
            Case(WORKLOAD, system, devices=1, settings=settings), against_cublas=False, samples=3
        )
        if result.check_failure:
            sys.exit(f"with tile {tile} its result could not be checked: {result.check_failure}")
        if not result.correct:
            sys.exit(f"with tile {tile} its result was off by {result.error:.2g} of the reference")
    print(PASSED)


if __name__ == "__main__":
    main()
