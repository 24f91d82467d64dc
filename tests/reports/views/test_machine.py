"""The views of a system and of a machine."""

import json

from ctaflow.reports.views.doctor import doctor_report
from ctaflow.reports.views.system import system_report
from ctaflow.runtime.cuda.handles import GpuInfo, PeerInfo
from ctaflow.runtime.results import Diagnosis, Finding
from ctaflow.sim.inputs.profiles import load_system


def test_show_gives_every_key_whole_with_its_unit_and_origin(printed):
    system = load_system("hgx-h200", {"link.latency_us": 7})
    report = system_report(system)
    lines = {line.split()[0]: line.split()[1:] for line in printed(report, 80).splitlines() if line.strip()}
    assert dict(system.specs()).keys() <= lines.keys()
    assert lines["link.latency_us"] == ["7", "µs", "(changed)"]
    assert lines["gpu.hbm_gb_s"] == ["4800", "GB/s", "(datasheet)"]
    assert json.loads(report.to_json())["parameters"]["gpu.sms"]["value"] == 132


def test_doctor_shows_each_link_and_what_is_missing(printed):
    gpus = tuple(
        GpuInfo(
            index=index,
            name="NVIDIA H200",
            capability=(9, 0),
            sms=132,
            memory_bytes=10**11,
            l2_bytes=1,
            uuid="",
            pci_address=f"0000:0{index}:00.0",
        )
        for index in range(2)
    )
    diagnosis = Diagnosis(
        software=(Finding(name="NCCL", ok=False, detail='pip install ".[gpu]"'),),
        gpus=gpus,
        links={(0, 1): PeerInfo(True, True), (1, 0): PeerInfo(True, False)},
        preset="hgx-h200",
        abilities=(Finding(name="compare", ok=True, detail=""),),
    )
    rows = [line.split() for line in printed(doctor_report(diagnosis), 80).splitlines()]
    assert ["GPU", "0", "-", "full"] in rows and ["GPU", "1", "access", "-"] in rows
    assert ["NCCL", "no", "pip", "install", '".[gpu]"'] in rows
    links = json.loads(doctor_report(diagnosis).to_json())["links"]
    assert links[1] == {"source": 1, "target": 0, "access": True, "atomics": False}
