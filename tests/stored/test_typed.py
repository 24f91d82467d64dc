"""Files that a user typed for the first release, following its manual, must open in every later one."""

from pathlib import Path

from ctaflow.sim.case import Settings
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.inputs.cases import read_cases
from ctaflow.sim.inputs.profiles import load_system

SAMPLES = Path(__file__).with_name("62e6e9c") / "typed"


def test_a_profile():
    system = load_system(SAMPLES / "profile.toml")
    assert (system.name, system.node.gpus, system.link.one_direction_gb_s) == ("lab", 4, 400)
    assert system.provenance["gpu.hbm_gb_s"].uncertainty == 25
    assert system.overrides == {"gpu.sms": 120}
    assert (system.measured.tokens, system.machines[0].driver) == ((128, 4096), "580.1")
    assert [accuracy.band for accuracy in system.validation] == [0.05]


def test_a_case_table():
    table = read_cases(SAMPLES / "cases.csv")
    first, second = (row.case for row in table.rows)
    assert (first.system.link.latency_us, first.workload.dims, first.workload.blocks) == (
        2,
        (1024, 4096, 1024),
        2,
    )
    assert first.settings == Settings(
        "hybrid", split="balanced", groups=2, kernel="plain", tile=(128, 256, 64), band=4, release="band"
    )
    assert first.timing == Timing(duty="looped", repeats=20, launch="eager", launch_us=6.5)
    assert second.workload == Workload(1024, (512, 2048, 512), "gelu", bias=True, norm="layer", residual=True)
    assert (second.sms, second.io) == (64, "first")
    assert second.settings == Settings("microbatch", split="layers", chunk_rows=256, handoff="copy")
    assert [(row.latency_us, row.source) for row in table.rows] == [(812.5, "lab"), (40.25, "lab")]
    assert table.notes == ()
