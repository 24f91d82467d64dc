"""Whole nodes, sound and faulty: the real CudaNode and pynvml, over stand-ins for CUDA, NCCL and NVML."""

import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pynvml
import pytest

from ctaflow import runtime
from ctaflow.calibrate import node as package
from ctaflow.calibrate.node import accept_node, all_reduce, cuda_node
from ctaflow.calibrate.node.health import judge_health
from ctaflow.calibrate.node.machine import Health, NodeGpu, PcieLink
from ctaflow.cli import main
from ctaflow.runtime import machine
from ctaflow.runtime.cuda import driver as driver_module
from ctaflow.sim.errors import HardwareError

from ...runtime.stand_in import StandIn
from .fake_nvml import BLACKWELL_FIELDS, HEALTHY_FABRIC, NOT_SUPPORTED, SLEEP, FakeGpu, FakeNvml
from .test_acceptance import blamed, printed

PARTS = {
    # Capability, SMs, GB; then TFLOP/s, and GB/s in memory, to the host and to a peer.
    "H200": ((9, 0), 132, 150, (656, 3770, 30, 369)),  # as measured, with the link of an H100
    "B200": ((10, 0), 148, 191, (1370, 6300, 30, 590)),  # a little under the slowest healthy figures
    "GB200": ((10, 0), 152, 197, (1500, 6500, 180, 680)),
    "B300": ((10, 3), 148, 287, (1500, 6500, 45, 680)),
    "GB300": ((10, 3), 152, 297, (1500, 6500, 180, 680)),
}
CRC, REPLAY = pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC, pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY

FLIT_CRC = pynvml.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL
FAILED_RECOVERY = pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS
BLACKWELL_ERRORS = (*range(206, 212), 213, 214, 215, 219, 221)
"""The ids of Blackwell's error counters for one link. The twelfth counter sums over the links."""
REGISTERED = pynvml.NVML_GPU_FABRIC_STATE_COMPLETED


class Rig(cuda_node.CudaNode):
    """Its loads give `rates` at once, and run `under_load`. All else is the real node's code."""

    def __init__(self, model, count):
        super().__init__()
        capability, sms, memory_gb, rates = PARTS[model]
        self.cuda = StandIn(count, name=f"NVIDIA {model}", capability=capability)
        self.cuda._gpus = [replace(gpu, sms=sms, memory_bytes=memory_gb * 10**9) for gpu in self.cuda._gpus]
        self.nvml = [FakeGpu(f"NVIDIA {model}") for _ in range(count)]
        for gpu in self.nvml if capability[0] == 10 else ():
            gpu.link_fields, gpu.architecture = BLACKWELL_FIELDS, pynvml.NVML_DEVICE_ARCH_BLACKWELL
        self.library = FakeNvml(self.nvml)
        kinds = ("compute", "memory", "host link", "link")
        self.rates = [dict(zip(kinds, rates, strict=True)) for _ in range(count)]
        self.under_load = lambda: None

    def busy(self, gpu):
        return None

    def sustain(self, loads, seconds):
        self.under_load()
        self.under_load = lambda: None
        peers = len(self.nvml) - 1 if len(loads) > 1 and loads[0].kind == "link" else 1
        return [
            replace(self._sense(load), rate=self.rates[load.gpus[0].index][load.kind] / peers)
            for load in loads
        ]


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(all_reduce, "wrong_sums", lambda *_: 0)

    def build(model="H200", count=8):
        built = Rig(model, count)
        monkeypatch.setattr(driver_module, "Driver", lambda: built.cuda)
        monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", built.library.function)
        monkeypatch.setattr(all_reduce, "_ROWS", 2)
        return built

    caches = (driver_module.get_driver, machine.load_nvml)
    for cache in caches:
        cache.cache_clear()
    yield build
    for cache in caches:
        cache.cache_clear()


def reasons(report):
    return " ".join(map(str, report.culprits))


@pytest.mark.parametrize(("model", "count"), [("H200", 8), ("B200", 8), ("GB200", 4)])
def test_a_healthy_node_passes_every_kind_of_check(rig, model, count):
    report = accept_node(machine=rig(model, count))
    assert (report.verdict, report.notes) == ("pass", ())
    parts = {"ECC", "row remapping", "PCIe replays", "NVLink state", "NVLink errors", "NCCL"}
    assert parts | {"fabric", "memory repair", "Xid errors", "recovery action"} <= report.groups().keys()


@pytest.mark.parametrize(("kind", "rate"), [("compute", 1250), ("link", 540)])
def test_a_b200_still_has_floors(rig, kind, rate):
    node = rig("B200")
    for rates in node.rates:
        rates[kind] = rate
    assert "under the preset's" in reasons(accept_node(machine=node))


@pytest.mark.parametrize("model", ["H200", "B300"])
def test_one_nvlink_of_eighteen_down_fails_and_is_named(rig, model):
    node = rig(model)
    node.nvml[5].links[11] = 0
    node.rates[5]["link"] *= 17 / 18
    report = accept_node(machine=node)
    assert (report.exit_status, blamed(report)) == (1, [(5,)])
    assert "17 of its 18 NVLinks are up. Down: NVLink 11" in printed(report)


def test_a_link_that_every_gpu_lacks_fails(rig):
    node = rig()
    for gpu in node.nvml:
        gpu.links.pop()
    assert reasons(accept_node(machine=node)).count("Down: NVLink 17") == 8


def test_a_gpu_that_alone_reports_no_links_fails(rig):
    node = rig()
    node.nvml[2].refusals["NvLinkState"] = NOT_SUPPORTED
    report = accept_node(machine=node)
    assert blamed(report) == [(2,)] and "0 of its 18" in reasons(report)


def test_a_link_that_sleeps_is_up(rig):
    node = rig("B200")
    node.nvml[0].links[:] = [SLEEP] * 18
    assert accept_node(machine=node).verdict == "pass"


@pytest.mark.parametrize(
    ("pcie", "rate", "words"),
    [
        ((1, 16), 3, "PCIe Gen1 x16, of Gen5 x16"),
        ((5, 16), 3, "under the floor of 10 (PCIe Gen5 x16)"),
        ((5, 8), 20, "downtrained link (PCIe Gen5 x8, of Gen5 x16)"),
        ((4, 16), 22, "downtrained link (PCIe Gen4 x16, of Gen5 x16)"),
    ],
)
def test_host_links_that_are_all_slow_fail_with_their_width_and_generation(rig, pcie, rate, words):
    node = rig()
    for gpu, rates in zip(node.nvml, node.rates, strict=True):
        gpu.pcie, rates["host link"] = pcie, rate
    report = accept_node(machine=node)
    assert report.exit_status == 1 and reasons(report).count(words) == 8


@pytest.mark.parametrize(
    ("model", "pcie", "most", "rate"),
    [("H200", (4, 16), (4, 16), 15), ("GB200", (4, 1), (4, 16), 180)],
    ids=["gen4-host", "c2c-beside-one-lane"],
)
def test_a_host_link_that_is_all_it_can_be_passes(rig, model, pcie, most, rate):
    node = rig(model)
    for gpu, rates in zip(node.nvml, node.rates, strict=True):
        gpu.pcie, gpu.most_pcie, rates["host link"] = pcie, most, rate
    assert accept_node(machine=node).verdict == "pass"


@pytest.mark.parametrize(
    ("model", "counter", "count", "words"),
    [
        ("H200", "uncorrected", 1, "1 uncorrected"),
        ("H200", "corrected", 11, "11 corrected"),
        ("H200", (CRC, 7), 10**6, "1,000,000 CRC errors on NVLink 7"),
        ("H200", (REPLAY, 17), 1, "1 replay errors on NVLink 17"),
        ("H200", (FLIT_CRC, 0), 10**5, "100,000 flit CRC errors on its NVLinks"),
        ("H200", (pynvml.NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL, 0), 10**5, "data CRC errors"),
        ("H200", (pynvml.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL, 0), 1, "replay errors"),
        ("H200", (pynvml.NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL, 0), 1, "recovery errors"),
        ("B200", (pynvml.NVML_FI_DEV_NVLINK_ECC_DATA_ERROR_COUNT_TOTAL, 0), 1, "1 data ECC errors"),
        *(("B200", (field, 9), 1, "on NVLink 9 (1 under load)") for field in BLACKWELL_ERRORS),
    ],
)
def test_errors_under_load_fail_their_gpu(rig, model, counter, count, words):
    node = rig(model)
    node.under_load = lambda: node.nvml[3].counts.update({counter: count})
    report = accept_node(machine=node)
    assert blamed(report) == [(3,)] and words in reasons(report)


def test_old_errors_and_a_few_corrected_ones_pass(rig):
    node = rig()
    node.nvml[3].counts.update({"corrected": 500, "replays": 500, (FLIT_CRC, 0): 10**7})
    node.nvml[3].rows = (4, 1, 0, 0)
    node.under_load = lambda: node.nvml[3].counts.update({"corrected": 1, "replays": 3, (FLIT_CRC, 0): 20})
    report = accept_node(machine=node)
    assert report.verdict == "pass" and "flit CRC errors on its NVLinks (20 under load)" in report.junit_xml()


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize(
    ("model", "field"),
    [
        ("H200", CRC),
        ("H200", REPLAY),
        ("H200", pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY),
        ("B200", FAILED_RECOVERY),
    ],
)
def test_one_nvlink_error_of_a_grave_kind_fails_though_it_is_older_than_the_test(rig, model, field, count):
    node = rig(model, count)
    node.nvml[0].counts[field, 4] = 1
    report = accept_node(machine=node, gpus=count)
    assert blamed(report) == [(0,)] and "on NVLink 4 (0 under load)" in reasons(report)


def test_blackwell_passes_with_other_old_errors_and_with_any_in_hoppers_deprecated_fields(rig):
    node = rig("B200")
    node.nvml[0].link_fields += (CRC,)
    node.nvml[0].counts.update(
        {(field, 4): 7 for field in (CRC, *BLACKWELL_ERRORS) if field != FAILED_RECOVERY}
    )
    report = accept_node(machine=node)
    assert report.verdict == "pass" and "7 successful recovery errors" in report.junit_xml()


def test_errors_after_a_counter_was_reset_are_new(rig):
    node, counter = rig("B200"), (pynvml.NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS, 2)
    node.nvml[0].counts[counter] = 50
    node.under_load = lambda: node.nvml[0].counts.subtract({counter: 47})
    assert "(3 under load)" in reasons(accept_node(machine=node))


@pytest.mark.parametrize(
    ("link", "per_minute"), [((5, 16), 31), ((4, 16), 16), ((5, 8), 16), ((6, 16), 62), ((7, 16), 62)]
)
@pytest.mark.parametrize("excess", [0, 1])
def test_the_limit_on_pcie_replays_follows_the_generation_and_the_width(rig, link, per_minute, excess):
    node = rig(count=1)
    node.nvml[0].pcie = node.nvml[0].most_pcie = link
    node.under_load = lambda: node.nvml[0].counts.update(replays=per_minute + excess)
    assert accept_node(machine=node, gpus=1, seconds=1).exit_status == excess


@pytest.mark.parametrize(("replays", "is_sound"), [(155, True), (156, False)])
def test_the_limit_on_pcie_replays_grows_with_the_loads_and_ignores_a_link_gone_idle(replays, is_sound):
    gpu = NodeGpu(index=0, uuid="GPU-0", pci_address="", name="")
    idle = PcieLink(generation=1, width=16, max_generation=5, max_width=16)
    before, after = ({gpu: Health(errors={"PCIe replay": count}, pcie=idle)} for count in (0, replays))
    (check,), _ = judge_health(before, after, 300, None)
    assert (check.outcome == "pass") == is_sound


@pytest.mark.parametrize("xid", [48, 64, 74, 79, 95, 119, 120, 140])
def test_a_fatal_xid_under_load_fails_its_gpu(rig, xid):
    node = rig(count=2)
    node.under_load = lambda: node.nvml[1].xids.extend([13, xid, 43])
    report = accept_node(machine=node, gpus=2)
    assert blamed(report) == [(1,)] and f"Xid {xid} (" in reasons(report)
    assert node.library.event_sets == {}


def test_other_xids_are_listed_and_pass(rig):
    node = rig(count=2)
    node.under_load = lambda: node.nvml[1].xids.extend([13, 94])
    report = accept_node(machine=node, gpus=2)
    assert report.verdict == "pass" and "Xid 13, Xid 94 under load" in report.junit_xml()


def test_a_fault_that_every_gpu_sees_in_the_fabric_blames_no_gpu(rig):
    node = rig()
    for gpu in node.nvml:
        gpu.fabric = (REGISTERED, 0, HEALTHY_FABRIC ^ 0x3)
    report = accept_node(machine=node)
    assert (report.exit_status, blamed(report)) == (1, [()]) and "degraded" in reasons(report)


@pytest.mark.parametrize("fabric", [(0, 0, 0), (REGISTERED, NOT_SUPPORTED, 0), (REGISTERED, 0, 0)])
def test_no_fabric_and_a_health_mask_that_is_not_supported_pass(rig, fabric):
    node = rig(count=2)
    node.nvml[0].fabric = fabric
    assert accept_node(machine=node, gpus=2).verdict == "pass"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rows": (0, 1, 1, 0)}, "takes a reset"),
        ({"rows": (0, 8, 0, 1)}, "needs replacing"),
        ({"rows": (0, 512, 0, 0)}, "512"),
        ({"unrepairable": 1}, "can't be repaired"),
        ({"recovery_action": 1}, "a reset of the GPU"),
        ({"recovery_action": 2}, "a reboot"),
        ({"recovery_action": 3}, "peer-to-peer"),
        ({"recovery_action": 4}, "drained"),
        ({"recovery_action": 6}, "recovery action 6"),
        ({"fabric": (pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED, 0, 0)}, "has not started"),
        ({"fabric": (pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS, 0, 0)}, "has not finished"),
        ({"fabric": (REGISTERED, pynvml.NVML_ERROR_TIMEOUT, 0)}, "failed to register"),
        ({"fabric": (REGISTERED, 0, HEALTHY_FABRIC ^ 0x03)}, "bandwidth is degraded"),
        ({"fabric": (REGISTERED, 0, HEALTHY_FABRIC ^ 0x0C)}, "route is being recovered"),
        ({"fabric": (REGISTERED, 0, HEALTHY_FABRIC ^ 0x30)}, "route is unhealthy"),
        ({"fabric": (REGISTERED, 0, HEALTHY_FABRIC ^ 0xC0)}, "timed out"),
        ({"fabric": (REGISTERED, 0, 0x2AA)}, "configuration is incorrect"),
        ({"refusals": {"Ecc": pynvml.NVML_ERROR_GPU_IS_LOST}}, "GPU is lost"),
    ],
)
def test_a_bad_record_fails_its_gpu(rig, change, words):
    node = rig()
    vars(node.nvml[6]).update(change)
    report = accept_node(machine=node)
    assert blamed(report) == [(6,)] and words in reasons(report)


def test_an_uncorrected_error_from_before_the_test_fails(rig):
    node = rig()
    node.nvml[1].counts["uncorrected"] = 2
    assert blamed(accept_node(machine=node)) == [(1,)]


@pytest.mark.parametrize("links", [[], [0] * 18, [1] * 18], ids=["none", "down", "up"])
def test_one_gpu_in_a_virtual_machine_passes_whatever_its_nvlinks(rig, links):
    node = rig(count=1)
    node.nvml[0].links = links
    report = accept_node(machine=node, gpus=1)
    assert report.verdict == "pass" and "has no peer" in printed(report)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "status", [NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_UNKNOWN]
)
def test_what_nvml_does_not_report_is_listed_and_not_judged(rig, status, count):
    node = rig(count=count)
    for gpu in node.nvml:
        gpu.refusals = dict.fromkeys(
            ("NvLink", "Field", "Ecc", "Rows", "Pcie", "Fabric", "Unrepairable", "Events", "Arch"), status
        )
    report = accept_node(machine=node, gpus=count)
    assert report.verdict == "pass" and "ECC" not in report.groups()
    for part in ("ECC", "fabric", "memory repair", "Xid errors", "recovery action"):
        assert f"{part}: NVML reports nothing for GPU 0" in printed(report)


@pytest.mark.parametrize(
    ("model", "count", "preset"), [("B300", 8, None), ("B300", 8, "hgx-b300"), ("GB300", 4, None)]
)
def test_a_healthy_part_with_no_preset_is_inconclusive_and_nobody_is_blamed(rig, model, count, preset):
    report = accept_node(preset, machine=rig(model, count))
    assert (report.exit_status, report.culprits) == (3, ())
    (unsure,) = (check for check in report.checks if check.outcome != "pass")
    assert f"none describes NVIDIA {model}" in unsure.detail


def test_a_part_with_no_preset_is_judged_by_its_siblings(rig):
    node = rig("B300")
    node.rates[2]["compute"] *= 0.8
    node.cuda._gpus[4] = replace(node.cuda._gpus[4], memory_bytes=250 * 10**9)
    assert blamed(accept_node(machine=node)) == [(4,), (2,)]
    assert accept_node(machine=node, gpus=9).checks[0].outcome == "fail"


def test_a_lone_part_with_no_preset_passes_no_rate(rig):
    report = accept_node(machine=rig("B300", 1))
    assert {check.outcome for check in report.checks if check.part == "compute"} == {"inconclusive"}


def test_a_part_with_no_preset_is_the_wrong_part_for_another_generation(rig):
    assert len(accept_node("hgx-h200", machine=rig("B300")).culprits) == 8


def test_nccl_that_cannot_start_fails_and_blames_no_gpu(rig, monkeypatch):
    node, failure = rig(), HardwareError("NCCL's start failed: unhandled system error")
    monkeypatch.setattr(all_reduce, "wrong_sums", Mock(side_effect=failure))
    report = accept_node(machine=node)
    assert (report.exit_status, blamed(report)) == (1, [()])
    assert reasons(report).startswith("NCCL: NCCL's start failed: unhandled system error")


def test_nccl_that_sums_wrongly_fails(rig, monkeypatch):
    node = rig()
    monkeypatch.setattr(all_reduce, "wrong_sums", lambda *_: 5)
    assert "words came out wrong" in reasons(accept_node(machine=node))


def test_nccl_that_is_not_installed_is_inconclusive(rig, monkeypatch):
    node, failure = rig(), HardwareError("NVIDIA's nccl library was not found")
    monkeypatch.setattr(all_reduce, "wrong_sums", Mock(side_effect=failure))
    assert accept_node(machine=node).exit_status == 3


@pytest.fixture
def without_fabric_manager(rig, monkeypatch):
    """The real driver's start, with cuInit returning 802."""
    from cuda.bindings import driver

    real = driver_module.Driver
    rig()
    monkeypatch.setattr(driver_module, "Driver", real)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="14.2"))
    monkeypatch.setattr(driver, "cuInit", lambda flags: (driver.CUresult(802),))
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@pytest.mark.parametrize("preset", [None, "hgx-h200"])
def test_without_fabric_manager_that_service_is_the_one_culprit(without_fabric_manager, preset):
    report = accept_node(preset)
    assert (report.exit_status, blamed(report), len(report.gpus)) == (1, [()], 8)
    assert "nvidia-fabricmanager" in reasons(report) and "has failed" not in printed(report)
    assert "nvidia-fabricmanager" in report.junit_xml()


def test_the_doctor_and_a_run_name_fabric_manager_too(without_fabric_manager):
    (driver,) = (finding for finding in runtime.doctor().software if finding.name == "driver")
    assert not driver.ok and "Fabric Manager" in driver.detail
    with pytest.raises(HardwareError, match="Fabric Manager"):
        runtime.detect_preset()


@pytest.mark.parametrize("missing", ["ml_dtypes", "cupy"])
def test_without_the_gpu_extra_the_status_is_2(monkeypatch, capsys, missing):
    for name in ("cuda_node", "exercises", "all_reduce", "sustain"):
        monkeypatch.delitem(sys.modules, f"{package.__name__}.{name}")
        monkeypatch.delattr(package, name)
    monkeypatch.setitem(sys.modules, missing, None)
    driver_module.get_driver.cache_clear()
    with pytest.raises(SystemExit) as ending:
        main(["validate", "--node", "--system", "hgx-h200"])
    assert ending.value.code == 2 and "gpu extra" in capsys.readouterr().err
