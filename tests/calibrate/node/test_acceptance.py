"""The acceptance test on a mock node, with one fault at a time put in."""

import io
import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from rich.console import Console

from ctaflow.calibrate.node import accept_node
from ctaflow.calibrate.node.expected import link_total_gb_s, preset_rate
from ctaflow.calibrate.node.machine import NodeGpu, Reading
from ctaflow.reports.views.acceptance import acceptance_report
from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.profiles import load_system


class MockNode:
    """Gives the preset's rates, unless `fault(load, ends, together, reading)` returns another reading."""

    def __init__(self, fault=None, preset="hgx-h200", count=None):
        self.system = load_system(preset)
        gpu = self.system.gpu
        self.found = [
            NodeGpu(
                index=index,
                uuid=f"GPU-{index:08x}",
                pci_address=f"0000:{0x19 + index:02X}:00.0",
                name=f"NVIDIA {gpu.model.upper()}",
                sms=gpu.sms,
                memory_gb=gpu.memory_gb,
            )
            for index in range(self.system.node.gpus if count is None else count)
        ]
        self.fault = fault or (lambda *_: None)
        self.rates = {kind: preset_rate(self.system, kind) or 50 for kind in KINDS}
        self.busy_after = {}
        self.cut = set()
        self.calls = []

    def gpus(self):
        return self.found

    def preset(self):
        return self.system.name

    def busy(self, gpu):
        return "another process" if len(self.calls) >= self.busy_after.get(gpu.index, 1e9) else None

    def reaches(self, sender, receiver):
        return (sender.index, receiver.index) not in self.cut

    def sustain(self, loads, seconds):
        self.calls.append((loads, seconds))
        return [self._read(load, together=len(loads) > 1) for load in loads]

    def _read(self, load, together):
        rate, peers = self.rates[load.kind], sum(gpu.index is not None for gpu in self.found) - 1
        if together and load.kind == "link":
            rate = link_total_gb_s(self.system, peers) / peers
        sound = Reading(rate=rate)
        return self.fault(load.kind, tuple(gpu.index for gpu in load.gpus), together, sound) or sound


KINDS = ("compute", "memory", "host link", "link")


def slowed(where, factor=0.7):
    def fault(kind, ends, together, sound):
        return replace(sound, rate=sound.rate * factor) if where(kind, ends, together) else None

    return fault


def replaced(where, **changes):
    return lambda kind, ends, together, sound: (
        replace(sound, **changes) if where(kind, ends, together) else None
    )


def blamed(report):
    return [tuple(gpu.index for gpu in culprit.gpus) for culprit in report.culprits]


def printed(report):
    console = Console(file=io.StringIO(), width=200)
    acceptance_report(report).print(console)
    return console.file.getvalue()


@pytest.mark.parametrize("preset", ["hgx-h100", "hgx-h200", "hgx-b200"])
def test_a_sound_node_passes_against_its_preset(preset):
    report = accept_node(machine=MockNode(preset=preset))
    assert (report.preset, report.verdict, report.exit_status, report.culprits) == (preset, "pass", 0, ())
    assert "PASS" in printed(report)


def test_every_gpu_and_directed_link_is_tried_alone_and_all_at_once():
    node = MockNode()
    accept_node(machine=node, seconds=40)
    for kind, count in (("compute", 8), ("memory", 8), ("host link", 8), ("link", 56)):
        calls = [(loads, seconds) for loads, seconds in node.calls if loads[0].kind == kind]
        *alone, (together, seconds) = calls
        assert len(set(together)) == count
        assert [loads for loads, _ in alone] == [[load] for load in together]
        assert seconds == 40 or kind == "host link"


@pytest.mark.parametrize(
    ("fault", "culprits"),
    [
        (slowed(lambda kind, ends, _: kind == "compute" and ends == (5,)), [(5,)]),
        (slowed(lambda kind, ends, together: kind == "compute" and ends == (2,) and together), [(2,)]),
        (slowed(lambda kind, ends, _: kind == "memory" and ends[0] in (1, 6)), [(1,), (6,)]),
        (slowed(lambda kind, ends, _: kind == "host link" and ends == (4,), 0.5), [(4,)]),
        (slowed(lambda kind, ends, _: ends == (3, 6)), [(3, 6)]),
        (slowed(lambda kind, ends, _: kind == "link" and ends[0] == 3), [(3,)]),
        (slowed(lambda kind, ends, _: kind == "link" and ends[1] == 7), [(7,)]),
        (slowed(lambda kind, ends, together: kind == "link" and 4 in ends and together, 0.2), [(4,)]),
        (slowed(lambda kind, ends, _: kind == "link"), [()]),
        (slowed(lambda kind, ends, together: kind == "link" and together), [()]),
        (replaced(lambda kind, ends, _: kind == "memory" and ends == (0,), wrong_words=1), [(0,)]),
        (replaced(lambda kind, ends, together: ends == (1, 2) and together, wrong_words=3), [(1, 2)]),
    ],
    ids=[
        "slow-gpu",
        "gpu-throttles-with-all-loaded",
        "two-slow-memories",
        "half-the-pcie-lanes",
        "one-direction-of-one-link",
        "port-out",
        "port-in",
        "port-with-all-loaded",
        "every-link",
        "switch-with-all-loaded",
        "one-bit-in-memory",
        "bits-on-a-loaded-link",
    ],
)
def test_a_fault_fails_the_node_and_its_culprit_is_named(fault, culprits):
    report = accept_node(machine=MockNode(fault))
    assert (report.verdict, report.exit_status, blamed(report)) == ("fail", 1, culprits)
    for gpu in (gpu for culprit in report.culprits for gpu in culprit.gpus):
        assert f"({gpu.uuid}, PCI {gpu.pci_address})" in printed(report)
        assert f"({gpu.uuid}, PCI {gpu.pci_address})" in report.junit_xml()


def test_the_preset_catches_gpus_that_are_all_equally_slow():
    report = accept_node(machine=MockNode(slowed(lambda kind, *_: kind == "compute")))
    assert len(report.culprits) == 8
    assert "30% under the preset's" in report.culprits[0].reason
    assert "siblings" not in report.culprits[0].reason


def test_siblings_catch_a_gpu_that_the_preset_lets_through():
    report = accept_node(
        machine=MockNode(slowed(lambda kind, ends, _: kind == "compute" and ends != (3,), 1.25))
    )
    assert blamed(report) == [(3,)]
    assert "20% under its siblings'" in report.culprits[0].reason
    assert "preset" not in report.culprits[0].reason


def test_tolerance_decides():
    fault = slowed(lambda kind, ends, _: ends == (3,), 0.93)
    assert accept_node(machine=MockNode(fault)).verdict == "pass"
    assert accept_node(machine=MockNode(fault), tolerance=0.05).verdict == "fail"


def test_direct_links_add_up_and_a_weak_gpu_does_not_drag_its_peers_into_blame():
    assert accept_node("h100-direct", machine=MockNode(preset="h100-direct")).verdict == "pass"
    fault = slowed(lambda kind, ends, together: kind == "link" and 2 in ends and together, 0.4)
    assert blamed(accept_node("h100-direct", machine=MockNode(fault, "h100-direct"))) == [(2,)]


def test_a_missing_gpu_fails_unless_fewer_were_ordered():
    report = accept_node(machine=MockNode(count=7))
    assert report.exit_status == 1
    assert "7 of the 8" in printed(report)
    assert accept_node(machine=MockNode(count=7), gpus=7).verdict == "pass"


def test_a_gpu_that_only_the_driver_lists_is_named():
    node = MockNode()
    node.found[6] = replace(node.found[6], index=None)
    report = accept_node(machine=node)
    assert [culprit.gpus for culprit in report.culprits] == [(node.found[6],)]


def test_no_gpu_at_all_never_passes():
    assert accept_node("hgx-h200", machine=MockNode(count=0)).exit_status == 1


@pytest.mark.parametrize("change", [{"sms": 114}, {"memory_gb": 80}, {"name": "NVIDIA H100 80GB HBM3"}])
def test_the_wrong_part_fails(change):
    node = MockNode()
    node.found[1] = replace(node.found[1], **change)
    assert blamed(accept_node(machine=node)) == [(1,)]


def test_a_pair_without_peer_access_fails():
    node = MockNode()
    node.cut = {(0, 5)}
    report = accept_node(machine=node)
    assert blamed(report) == [(0, 5)]
    assert "no peer access" in report.culprits[0].reason


def test_a_busy_gpu_is_left_alone_and_makes_the_test_inconclusive():
    node = MockNode()
    node.busy_after = {2: 0}
    report = accept_node(machine=node)
    assert (report.verdict, report.exit_status, report.culprits) == ("inconclusive", 3, ())
    assert not any(node.found[2] in load.gpus for loads, _ in node.calls for load in loads)
    assert "GPU 2 is busy" in printed(report)


def test_a_job_that_arrives_midway_excuses_slowness_but_not_wrong_bits():
    def on_gpu_2(kind, ends, together):
        return ends == (2,) and together

    for fault, verdict in ((slowed(on_gpu_2), "inconclusive"), (replaced(on_gpu_2, wrong_words=1), "fail")):
        node = MockNode(fault)
        node.busy_after = {2: 10}
        assert accept_node(machine=node).verdict == verdict


def test_a_skipped_check_is_inconclusive_and_a_failure_outranks_it():
    skip = replaced(lambda kind, ends, _: kind == "memory" and ends == (1,), skipped="out of memory")
    assert accept_node(machine=MockNode(skip)).exit_status == 3
    assert accept_node(machine=MockNode(skip, count=7)).exit_status == 1


def test_a_gpu_that_faults_is_blamed_and_the_others_are_still_tested():
    node = MockNode(replaced(lambda kind, ends, _: ends == (4,), fault="CUDA_ERROR_ECC_UNCORRECTABLE"))
    report = accept_node(machine=node)
    assert blamed(report) == [(4,)]
    assert sum(node.found[4] in load.gpus for loads, _ in node.calls for load in loads) == 1
    assert len(node.calls[-1][0]) == 7 * 6


def test_gpus_that_fail_only_after_another_has_faulted_are_not_blamed():
    node = MockNode(replaced(lambda kind, ends, _: ends[0] >= 4 or kind != "compute", fault="launch failed"))
    assert blamed(accept_node(machine=node)) == [(4,)]


def test_junit_and_json_agree_with_the_checks():
    node = MockNode(replaced(lambda kind, ends, _: ends == (4,), fault="<hung> & \x1b[2J [bold]"))
    report = accept_node(machine=node)
    root = ElementTree.fromstring(report.junit_xml())
    outcomes = [check.outcome for check in report.checks]
    assert int(root.get("tests")) == len(root.findall("*/testcase")) == len(outcomes)
    assert int(root.get("failures")) == len(root.findall("*/*/failure")) == outcomes.count("fail") == 1
    assert int(root.get("errors")) == len(root.findall("*/*/error")) == outcomes.count("inconclusive") > 0
    assert root.find("*/*/failure").get("message").startswith("<hung> &")
    data = json.loads(acceptance_report(report).to_json())
    assert (data["verdict"], data["culprits"][0]["gpus"][0]["uuid"]) == ("fail", node.found[4].uuid)
    assert "[bold]" in printed(report)


def test_progress_counts_up_to_its_total():
    steps = []
    accept_node(
        machine=MockNode(count=2), gpus=2, progress=lambda _, done, total: steps.append((done, total))
    )
    assert steps == [(done, 12) for done in range(13)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "this-node.toml"}, "shipped preset"),
        ({"seconds": 0}, "seconds"),
        ({"seconds": float("nan")}, "seconds"),
        ({"tolerance": 10}, "tolerance"),
        ({"gpus": 0}, "number of GPUs"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        accept_node(machine=MockNode(), **options)
