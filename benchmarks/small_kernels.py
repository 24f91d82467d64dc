"""The bandwidth of the kernels that the baselines need beside cuBLAS, against that of a plain copy.

Run `python benchmarks/small_kernels.py`. It counts the bytes read and written, on 8192 x 8192 values.
"""

from statistics import median

import numpy as np

from ctaflow.runtime.cuda.devices import home_stream
from ctaflow.runtime.cuda.driver import get_driver
from ctaflow.runtime.cuda.handles import BF16_BYTES, Matrix
from ctaflow.runtime.cuda.small_kernels import Output, fill_normal
from ctaflow.runtime.launchers import elementwise, norms, transfers
from ctaflow.runtime.measurement.timing import Stopwatch
from ctaflow.runtime.ranks.world import World
from ctaflow.sim.hardware.device import Device

SIDE = 8192
MATRIX_BYTES = SIDE * SIDE * BF16_BYTES
TURNS = 7


def main() -> None:
    driver = get_driver()
    stream = home_stream(driver, 0)
    x, y, wide = (Matrix.over(driver.allocate(0, n * MATRIX_BYTES), SIDE, n * SIDE) for n in (1, 1, 2))
    for seed, matrix in enumerate((x, y, wide)):
        fill_normal(driver, stream, matrix, (0, 0), seed, 1.0)()
    ones = driver.upload(0, np.ones(SIDE, np.float32))
    passes_and_launch = {
        "copy": (2, driver.copy(stream, y, x)),
        "bias and GELU": (2, elementwise.pointwise(driver, stream, y, x, activation="gelu", bias=ones)),
        "SwiGLU": (3, elementwise.pointwise(driver, stream, y, wide, activation="swiglu")),
        "residual": (3, elementwise.pointwise(driver, stream, y, y, addend=x)),
        "RMS norm": (2, norms.norm(driver, stream, Output(y), x, "rms", ones, None, 1e-5)),
        "layer norm": (2, norms.norm(driver, stream, Output(y), x, "layer", ones, ones, 1e-5)),
        "all-reduce of two": (4, transfers.between_partitions(driver, stream, "all_reduce", [x, y])),
    }
    stopwatch, speeds = (
        Stopwatch(World(driver, [Device(0, driver.gpus()[0].sms)]), [stream]),
        {name: [] for name in passes_and_launch},
    )
    for turn in range(1 + TURNS):
        for name, (passes, launch) in passes_and_launch.items():
            speeds[name].append(passes * MATRIX_BYTES / stopwatch.time(launch, gated=turn > 0) / 1e3)
    print(driver.gpus()[0].name)
    gb_s = {name: median(runs[1:]) for name, runs in speeds.items()}
    for name, speed in gb_s.items():
        print(f"{name}: {speed:.0f} GB/s, {speed / gb_s['copy']:.2f} of a copy")


if __name__ == "__main__":
    main()
