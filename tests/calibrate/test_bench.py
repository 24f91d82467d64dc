"""Calibrating a machine: a stand-in for the driver runs the microbenchmarks, and the simulator the cases."""

from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from types import SimpleNamespace

import numpy as np
import pytest

from ctaflow.calibrate import calibrate, validate
from ctaflow.calibrate.bench import cases, detection, kernels, key_cases, live, micro, planning, steps
from ctaflow.calibrate.formulas import FORMULAS
from ctaflow.calibrate.holdout import is_held_out
from ctaflow.calibrate.measurements import read_measurements
from ctaflow.calibrate.results import no_progress
from ctaflow.calibrate.rows import ClockRow, MicroRow, SustainRow
from ctaflow.calibrate.trace_tables import load_trace
from ctaflow.runtime.cuda import driver as driver_module
from ctaflow.runtime.cuda import small_kernels
from ctaflow.runtime.cuda.build import build
from ctaflow.runtime.launchers.stages import choice
from ctaflow.runtime.results import Measurement
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import HardwareError, InputError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.records import Machine
from ctaflow.sim.inputs.cells import case_from_cells, cells_from_case
from ctaflow.sim.inputs.nccl_log import CollectiveTime
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.planner import resolve
from ctaflow.sim.planner.runnable import check_runnable
from ctaflow.sim.planner.trial import Trial
from ctaflow.sim.strategies import candidates

from ..runtime.stand_in import StandIn
from .fake_node import FakeDriver, modelled_benchmarks

H200 = load_system("hgx-h200")


class Clocked(StandIn):
    """Its stopwatch runs a little longer at every reading, so that a longer chase takes longer."""

    readings = 0

    def elapsed_us(self, start, stop):
        self.readings += 1
        return 10 + self.readings

    def submit(self, name, stream, reads, writes, compute):
        self.work.clear()
        self._behind[stream] = frozenset()
        super().submit(name, stream, reads, writes, None)


@pytest.fixture
def machine(monkeypatch):
    """One GPU, a few of the cases, and small buffers."""
    state = SimpleNamespace(driver=Clocked(), runs=[], slowdown=1.0, fallback=False, interrupt_at=None)
    state.faults = {}

    def measure(case, *, trace, check, **_):
        if len(state.runs) == state.interrupt_at:
            raise KeyboardInterrupt
        state.runs.append(case)
        trial = Trial(candidates(case)[0])
        latency_us = trial.latency_us("analytic") * state.slowdown
        traced = trial.trace() if trace else None
        faults = state.faults if check and trial.case.settings.tile else {}
        return Measurement(
            spread=0,
            method="",
            hardware=None,
            clocks=(),
            kernel="",
            speed_vs_cublas=1,
            **{"error": 1e-3 if check else None} | faults,
            case=trial.case,
            latency_us=latency_us,
            samples_us=np.full(case.timing.repeats or 1, latency_us),
            fallback=state.fallback and trial.case.settings.tile is not None,
            trace=traced,
            tile_cycles=dict.fromkeys(trial.plans[0].operations, 131_900.0),
            notes=(),
        )

    planned = cases.planned_cases
    monkeypatch.setattr(cases, "planned_cases", lambda *given: islice(planned(*given), 16))
    monkeypatch.setattr(cases, "swept_cases", lambda system: ())
    for name in ("paper_cases", "paper_sweeps", "model_cases", "further_model_cases"):
        monkeypatch.setattr(key_cases, name, lambda *_: ())
    monkeypatch.setattr(planning, "prepare", lambda todo, *_: {case: candidates(case)[0] for case in todo})
    monkeypatch.setattr(kernels, "measure", measure)
    monkeypatch.setattr(kernels, "_COOLING_S", 0)
    monkeypatch.setattr(micro, "MIB", 4096)
    monkeypatch.setattr(micro, "_SAMPLES", 1)
    for module in (micro, small_kernels):
        monkeypatch.setattr(module, "build", lambda source: SimpleNamespace(cubin=b""))
    for module in (driver_module, live):
        monkeypatch.setattr(module, "get_driver", lambda: state.driver)
    return state


def measure_into(folder, machine):
    return steps.measure_machine(machine.driver, H200, folder, no_progress)


def test_calibrate_measures_fits_and_writes_a_profile(machine, tmp_path):
    seen = []
    result = calibrate(output=tmp_path / "node.toml", progress=lambda *step: seen.append(step))

    assert result.raw_rows == tmp_path / "node.rows"
    assert all(0 <= done <= total for _, done, total in seen)
    system = load_system(tmp_path / "node.toml")
    assert (system.name, system.machines[0].gpu, system.machines[0].cuda) == ("node", "h200", "13.0")
    assert system.provenance["launch.host_us"].origin == "measured"
    assert "link.store_efficiency" in result.undetermined
    assert not any("x_step" in note for note in result.notes)
    assert len(load_trace(result.raw_rows / "trace")[1].ctas) > 100


def test_one_gpu_times_every_mechanism_but_the_links(machine, tmp_path):
    assert measure_into(tmp_path, machine) == []

    rows = read_measurements([tmp_path])
    unlinked = {name for name in FORMULAS if not name.startswith("peer_")}
    assert {row.benchmark for row in rows.of_kind(MicroRow)} == unlinked
    assert all(rows.of_kind(kind) for kind in (ClockRow, SustainRow, Machine))


def test_several_gpus_add_links_and_collectives(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "Microbenchmarks", modelled_benchmarks)
    machine.driver = FakeDriver(4)
    assert measure_into(tmp_path, machine) == []

    rows = read_measurements([tmp_path])
    assert "peer_store" in {row.benchmark for row in rows.of_kind(MicroRow)}
    assert {row.ranks for row in rows.of_kind(CollectiveTime)} == {2, 4}


def test_a_node_is_timed_on_links_then_the_papers_cases_then_llama_70b(tmp_path):
    suite = steps.calibration_steps(H200, 8, tmp_path)

    stages = [stage for stage, _ in groupby(step.stage for step in suite)]
    assert stages == ["links", "paper", "models", "mechanisms", "sweeps", "rest"]
    paper, models = ([step.case for step in suite if step.stage == stage] for stage in stages[1:3])
    assert {(case.devices, case.workload.depth, case.sms) for case in paper} == {
        (n, n, None) for n in (2, 4, 8)
    }
    assert (models[0].workload.model, models[0].workload.blocks, models[0].devices) == (
        "llama-3.1-70b",
        80,
        8,
    )
    assert len(list(groupby(step.ranks for step in suite if step.ranks))) <= 14


def test_llama_70b_is_not_tried_on_gpus_that_cannot_hold_it():
    def models(preset, gpus):
        return {case.workload.model for case in key_cases.model_cases(load_system(preset), gpus)}

    assert models("hgx-h100", 2) == {"llama-3.1-8b"}
    assert models("hgx-h100", 4) == models("hgx-h200", 2) == {"llama-3.1-8b", "llama-3.1-70b"}


def test_cases_are_planned_in_workers_and_their_kernels_built(monkeypatch):
    built = []
    monkeypatch.setattr(choice, "build_all", built.extend)
    case = Case(Workload(256, (512,) * 3), H200, sms=64, settings=Settings("pipeline", kernel="plain"))
    assert planning.prepare([case], StandIn().gpus()[0], no_progress) == {case: resolve(case)}
    assert {source.file for source in built} == {"hopper.cu"}


def test_only_gpus_that_reach_one_another_count_as_linked():
    assert detection.linked_gpus(FakeDriver(4, apart={(2, 0)})) == 2


def test_an_interrupted_run_resumes_and_repeats_nothing(machine, tmp_path):
    machine.interrupt_at = 14
    with pytest.raises(KeyboardInterrupt):
        measure_into(tmp_path, machine)
    assert 0 < len(read_measurements([tmp_path]).cases) < 16

    machine.interrupt_at = None
    (note,) = measure_into(tmp_path, machine)

    assert "already in" in note
    assert len(read_measurements([tmp_path]).cases) == 16
    assert len(set(machine.runs)) == len(machine.runs)


def test_rows_of_another_machine_are_not_resumed(machine, tmp_path):
    machine.interrupt_at = 0
    with pytest.raises(KeyboardInterrupt):
        measure_into(tmp_path, machine)
    machine.driver = FakeDriver(2)
    with pytest.raises(InputError, match="whose gpus is 1, but here it is 2"):
        measure_into(tmp_path, machine)


def test_the_fallback_kernel_leaves_no_row(machine, tmp_path):
    machine.fallback = True
    (note,) = measure_into(tmp_path, machine)

    rows = read_measurements([tmp_path])
    assert "fell back" in note
    assert {row.case.settings.strategy for row in rows.cases} == {"single"}
    assert not rows.of_kind(ClockRow)
    assert "fence" not in {row.benchmark for row in rows.of_kind(MicroRow)}


@pytest.mark.parametrize(
    ("faults", "reason"),
    [
        ({"error": 0.5}, "was wrong"),
        ({"error": float("nan")}, "was wrong"),
        ({"error": None, "check_failure": "no memory"}, "could not be checked (no memory)"),
    ],
)
def test_a_wrong_or_unchecked_result_never_enters_the_fit(machine, tmp_path, faults, reason):
    machine.faults = faults
    notes = measure_into(tmp_path, machine)

    rows = read_measurements([tmp_path])
    assert notes and all(reason in note and "ctaflow run --system" in note for note in notes)
    assert {row.case.settings.strategy for row in rows.cases} == {"single"}
    assert not rows.of_kind(ClockRow) and not (tmp_path / "trace").exists()

    machine.faults = {}
    measure_into(tmp_path, machine)
    assert len(read_measurements([tmp_path]).cases) == 16


@pytest.mark.parametrize(("error", "rows"), [(1e-3, 1), (0.5, 0)])
def test_a_share_enters_the_fit_only_if_its_whole_plan_is_right(machine, monkeypatch, tmp_path, error, rows):
    share = Case(Workload(256, (512,) * 3), H200, devices=2, as_device=1, settings=Settings("pipeline"))
    monkeypatch.setattr(cases, "planned_cases", lambda *_: [share])
    monkeypatch.setattr(kernels, "measure", partial(unless_a_share, kernels.measure))
    machine.faults = {"error": error}
    measure_into(tmp_path, machine)
    assert len(read_measurements([tmp_path]).cases) == rows


def unless_a_share(measure, case, *, check, **options):
    return measure(case, check=check and case.as_device is None, **options)


def test_a_step_that_the_machine_refuses_is_named_and_skipped(machine, tmp_path, monkeypatch):
    def refuse(self):
        raise HardwareError("there is no pinned memory")

    monkeypatch.setattr(micro.Microbenchmarks, "host_link", refuse)
    (note,) = measure_into(tmp_path, machine)
    assert "pinned host memory" in note and "no pinned memory" in note


def test_another_gpu_keeps_its_own_name():
    system = detection.this_machine(StandIn(name="NVIDIA H800"), None)
    assert system.gpu.model == "h800"
    assert detection.this_machine(StandIn(), replace(H200, name="mine")).name == "mine"


@pytest.mark.parametrize(("slowdown", "passed"), [(1.0, True), (1.3, False)])
def test_live_validation_fails_a_slow_machine(machine, slowdown, passed):
    machine.slowdown = slowdown
    result = validate(live=True)
    assert result.passed is passed
    assert "H200" in result.origin
    assert result.overlay.parts_at_us is None


def test_live_validation_takes_no_mean_of_one_row():
    sample = live.sample_cases(cases.planned_cases(H200, 1))
    assert sum(case.system.link.between_partitions == "host" for case in sample) == 4
    assert 0.25 <= len(sample) / len([*cases.planned_cases(H200, 1)]) < 0.3


def test_live_validation_goes_on_past_a_case_that_the_machine_refuses(machine, monkeypatch):
    def without_pipelines(case, **options):
        if case.settings.strategy == "pipeline":
            raise HardwareError("GPU 0 has no native peer atomics")
        return measure(case, **options)

    measure = kernels.measure
    monkeypatch.setattr(kernels, "measure", without_pipelines)
    result = validate(live=True)
    assert {row.case.settings.strategy for row in result.rows} == {"single"}
    assert "atomics" in result.notes[0]


def test_a_trace_that_the_machine_refuses_loses_no_rows(machine, monkeypatch, tmp_path):
    def refuse(case):
        raise HardwareError("the GPU has no partitions")

    monkeypatch.setattr(kernels, "traced", refuse)
    note = "Tracing a pipeline: left out, as the GPU has no partitions."
    result = validate(live=True)
    assert result.rows and result.overlay is None and result.notes == (note,)
    assert note in measure_into(tmp_path, machine)
    assert len(read_measurements([tmp_path]).cases) == 16


def test_a_full_node_is_timed_on_every_device_count_and_no_case_twice():
    for name in ("hgx-h200", "hgx-b200"):
        system = load_system(name)
        suite = [*cases.planned_cases(system, 8), *cases.swept_cases(system)]
        assert len(set(suite)) == len(suite)
        assert {case.devices for case in suite if case.sms is None} == {1, 2, 4, 8}


@pytest.mark.parametrize("preset", ["hgx-h200", "h100-direct"])
def test_one_gpu_times_its_share_of_eight_and_the_rows_read_back(preset):
    shares = [case for case in cases.planned_cases(load_system(preset), 1) if case.as_device is not None]
    assert {is_held_out(case.workload) for case in shares} == {True, False}
    for case in shares:
        check_runnable(settled := candidates(case)[0])
        assert case_from_cells(cells_from_case(settled)) == settled


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_the_chase_compiles(target):
    assert "ld.relaxed.sys" in build(micro.chase_source(target)).ptx


@pytest.mark.gpu
def test_microbenchmarks_run():
    driver = driver_module.get_driver()
    benchmarks = micro.Microbenchmarks(driver, "any")
    chains = [row.latency_us for row in benchmarks.launches() if row.benchmark == "launches"]
    assert chains == sorted(chains)
    assert all(row.latency_us > 0 for row in (*benchmarks.memory(64), *benchmarks.host_link()))


@pytest.mark.multi_gpu
def test_link_benchmarks_run():
    benchmarks = micro.Microbenchmarks(driver_module.get_driver(), "any")
    assert all(row.latency_us > 0 for row in (*benchmarks.peer_link(), *benchmarks.collectives(2)))
