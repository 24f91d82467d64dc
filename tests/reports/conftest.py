"""Small results that many tests of reports share."""

import io

import numpy as np
import pytest
from rich.console import Console

from ctaflow.runtime.cuda.handles import GpuInfo
from ctaflow.runtime.results import Clocks, MeasuredHardware, Measurement
from ctaflow.sim import compare
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.inputs.cells import case_from_cells
from ctaflow.sim.plan.trace import CTA, TRANSFER, Trace


@pytest.fixture(scope="session")
def comparison():
    cells = {"system": "hgx-h200", "devices": 4, "tokens": 2048, "dims": "2048-4096-2048"}
    return compare(case_from_cells(cells | {"tile": "128x256x64", "band": 2}), trace=True)


@pytest.fixture(scope="session")
def pipelined(comparison):
    return next(result for result in comparison.results if result.strategy == "pipeline")


@pytest.fixture(scope="session")
def printed():
    """What a report looks like in a terminal of some width."""

    def render(report, width=120):
        console = Console(file=io.StringIO(), width=width)
        report.print(console)
        return console.file.getvalue()

    return render


@pytest.fixture(scope="session")
def measurement_of():
    gpu = GpuInfo(
        index=0,
        name="NVIDIA H200",
        capability=(9, 0),
        sms=132,
        memory_bytes=150 * 10**9,
        l2_bytes=60 * 2**20,
        uuid="GPU-0",
        pci_address="0000:19:00.0",
    )
    clocks = Clocks(gpu=0, sm_mhz=1755, memory_mhz=3201, power_w=410.0, temperature_c=40, throttled_by=())

    def make(case, latency_us, **changes):
        fields = {
            "samples_us": (latency_us,),
            "spread": 0.01,
            "method": "rested, median of 7",
            "hardware": MeasuredHardware(gpus=(gpu,), driver="580.1"),
            "clocks": (clocks,),
            "error": 2e-3,
            "kernel": "wgmma" if case.settings.tile else "cuBLAS",
            "speed_vs_cublas": 1.02,
        }
        return Measurement(case=case, latency_us=latency_us, **fields | changes)

    return make


@pytest.fixture(scope="session")
def waves():
    """A trace in which each SM of each device runs `count` CTAs of 10 µs, a wave behind the device before."""

    def make(devices, sms, count, names=None):
        device, wave, sm = (index.ravel() for index in np.indices((devices, count, sms)))
        ctas = np.zeros(len(sm), CTA)
        ctas["operation"], ctas["device"], ctas["sm"], ctas["tile"] = device, device, sm, wave * sms + sm
        ctas["taken_us"] = ctas["start_us"] = 10.0 * (wave + device)
        ctas["end_us"] = ctas["signalled_us"] = ctas["start_us"] + 10
        sent = ctas[device < devices - 1]
        transfers = np.zeros(len(sent), TRANSFER)
        transfers["operation"], transfers["source"] = sent["operation"], sent["device"]
        transfers["target"], transfers["bytes"] = sent["device"] + 1, 1000
        transfers["start_us"], transfers["end_us"] = sent["end_us"], sent["end_us"] + 2
        return Trace(
            origin="simulated",
            devices=tuple(Device(gpu, sms) for gpu in range(devices)),
            operations=names or tuple(f"layer {index}" for index in range(devices)),
            ctas=ctas,
            transfers=transfers,
        )

    return make
