"""The fit, on rows that the simulator made from known parameters."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from ctaflow.calibrate import calibrate, solver, validate
from ctaflow.calibrate.holdout import is_held_out
from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.inputs.cells import cells_from_case
from ctaflow.sim.inputs.models import load_model
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.inputs.tables import csv_text
from ctaflow.sim.ops.collective import nccl_us
from ctaflow.sim.planner import latency_us
from ctaflow.sim.planner.evidence import evidence

BASE = load_system("hgx-h200")
TRUTH = {"power.top_clock_ghz": 1.3, "gpu.hbm_efficiency": 0.55}
SHAPES = list(product((16, 128, 1024, 4096), product((1024, 4096, 8192, 12288), (2048, 6144, 14336))))


def gemm(system, tokens, dims):
    return Case(Workload(tokens, dims), system, devices=1, settings=Settings("single"))


def write_rows(path, system, noise=0.0, shapes=SHAPES, spoil_held_out=1.0, seed=0):
    random = np.random.default_rng(seed)
    rows = []
    for tokens, dims in shapes:
        case = gemm(system, tokens, dims)
        factor = np.exp(random.normal(0, noise)) * (spoil_held_out if is_held_out(case.workload) else 1)
        rows.append(cells_from_case(replace(case, system=BASE)) | {"latency_us": latency_us(case) * factor})
    path.write_text(csv_text(list(rows[0]), rows))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fit")


@pytest.fixture(scope="module")
def fitted(folder):
    table = write_rows(folder / "rows.csv", BASE.varied(TRUTH), noise=0.02)
    # Cases alone can't tell a slow clock from a slow kernel. A tile's cycles beside its time can.
    clocks = [
        f"h200,{sms},8,{132_000 / 1300 * noise:.2f},132000" for sms, noise in ((8, 1.01), (32, 0.99), (64, 1))
    ]
    (folder / "clocks.csv").write_text("\n".join(["gpu,sms,row_group,tile_us,tile_cycles", *clocks]))
    return calibrate([table, folder / "clocks.csv"], output=folder / "slow.toml")


def test_known_parameters_come_back_from_noisy_rows(fitted):
    found = {parameter.key: parameter for parameter in fitted.parameters}
    for key, truth in TRUTH.items():
        assert found[key].value == pytest.approx(truth, rel=0.04)
        assert abs(found[key].value - truth) < 3 * found[key].uncertainty
    assert fitted.validation.groups[0].held_out.mean < 0.03


def test_what_the_rows_cannot_determine_is_named_and_left_alone(fitted):
    assert {"link.store_efficiency", "protocol.fence_us", "collectives.ring_efficiency"} <= {
        *fitted.undetermined
    }
    for key in fitted.undetermined:
        assert fitted.system[key] == BASE[key]


def test_the_profile_holds_origins_range_and_errors(fitted):
    system = load_system(fitted.profile)
    origin = system.provenance["power.top_clock_ghz"]
    assert origin.origin == "fitted" and 0 < origin.uncertainty < 0.05
    assert system.measured.tokens == (16, 4096)

    inside, outside = (evidence(gemm(system, tokens, (4096, 4096))) for tokens in (2048, 65536))
    assert inside.validated and not inside.extrapolated and inside.records[0].mean < 0.03
    assert inside.band == evidence(gemm(BASE, 2048, (4096, 4096))).band  # So few rows can't narrow it.
    assert outside.extrapolated


def test_validation_tells_the_fitted_rows_of_a_profile_from_the_others(fitted, folder):
    rows = validate(folder / "rows.csv", system=load_system(fitted.profile), engine="analytic").rows
    assert all(not row.held_out for row in rows if not is_held_out(row.case.workload))
    assert any(row.held_out for row in rows)


def test_rows_that_agree_with_the_base_leave_its_physics_in_place(tmp_path):
    # The rows hardly tell the clock from the efficiency, so a single draw of the noise can move one by 5%.
    tables = (write_rows(tmp_path / f"{seed}.csv", BASE, noise=0.03, seed=seed) for seed in range(6))
    systems = [calibrate(table, output=table.with_suffix(".toml")).system for table in tables]
    for key in ("power.top_clock_ghz", "cublas.efficiency", "gpu.hbm_efficiency"):
        assert np.mean([abs(system[key] / BASE[key] - 1) for system in systems]) < 0.03, key


def test_held_out_rows_never_reach_the_fit(fitted, folder, tmp_path):
    table = write_rows(tmp_path / "rows.csv", BASE.varied(TRUTH), noise=0.02, spoil_held_out=2.0)
    spoilt = calibrate([table, folder / "clocks.csv"], output=tmp_path / "spoilt.toml")
    assert spoilt.parameters == fitted.parameters
    assert not spoilt.validation.passed


def test_one_shape_is_fitted_whole_and_gives_no_band(tmp_path):
    shapes = [(tokens, (4096, 14336)) for tokens in (64, 1024, 8192)]
    assert is_held_out(Workload(*shapes[0]))
    result = calibrate(
        [write_rows(tmp_path / "rows.csv", BASE.varied(TRUTH), shapes=shapes)], output=tmp_path / "p.toml"
    )
    assert any("too few shapes" in note for note in result.notes)
    assert not evidence(gemm(load_system(result.profile), *shapes[1])).validated


def test_a_slow_run_on_several_gpus_leaves_one_gpu_as_it_was_validated(tmp_path):
    layer = load_model("llama-3.1-8b", 4096, scope="layer")
    several = Case(layer, BASE, devices=8, settings=Settings("tp"))
    row = cells_from_case(several) | {"latency_us": 1.08 * latency_us(several)}
    (table := tmp_path / "row.csv").write_text(csv_text(list(row), [row]))
    system = calibrate(table, output=tmp_path / "p.toml").system

    one = Case(layer, system, devices=1, settings=Settings("single"))
    assert evidence(one).validated and latency_us(one) == latency_us(replace(one, system=BASE))
    assert latency_us(replace(several, system=system)) > 1.02 * latency_us(several)


def test_an_nccl_log_changes_only_the_links_and_the_collectives(tmp_path):
    sizes = [2**power for power in range(20, 31)]
    lines = [f"#  Rank {rank} Group 0 Pid 1 on node device {rank} [0x18] NVIDIA H200" for rank in range(8)]
    lines.append("# size count type redop root time algbw busbw #wrong time algbw busbw #wrong")
    for size in sizes:
        time_us = 1.4 * nccl_us(BASE, "all_reduce", 8, size)
        lines.append(
            f"{size} {size // 2} half sum -1 "
            + f"{time_us:.2f} {size / time_us / 1e3:.2f} {1.75 * size / time_us / 1e3:.2f} 0 " * 2
        )
    (log := tmp_path / "all_reduce.log").write_text("\n".join(lines))

    result = calibrate([log], output=tmp_path / "p.toml")

    assert all(parameter.key.startswith(("link.", "collectives.")) for parameter in result.parameters)
    for size in sizes:
        slower = nccl_us(result.system, "all_reduce", 8, size) / nccl_us(BASE, "all_reduce", 8, size)
        assert slower == pytest.approx(1.4, rel=0.1)


def test_of_two_parameters_that_only_act_together_one_is_determined():
    together, alone, idle = np.full(50, 10.0), np.linspace(-10, 10, 50), np.zeros(50)
    kept = solver.determined("abcd", np.column_stack([together, together, alone, idle]))
    assert kept in (["a", "c"], ["b", "c"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("system,devices,tokens,dims\nhgx-h200,1,128,64-64\n", "holds no measurements. Give a case table"),
        ("system,tokens,latency_us\nhgx-h200,128,5\nhgx-h100,128,5\n", "several GPUs .h100, h200"),
        ("system,tokens,latency_us\nhgx-h200,128,-5\n", "line 2.*positive"),
        ("gpu,benchmark,latency_us\nh200,lunches,5\n", "line 2.*Did you mean 'launches'"),
        ("gpu,busy_for_ms,latency_us\nh200,,5\n", "line 2: busy_for_ms is missing"),
        ("gpu,op,ranks,bytes,latency_us\nh200,all_reduce,2,0,5\n", "bytes must be more than zero"),
        ("gpu,op,ranks,bytes,latency_us\nz900,all_reduce,2,512,5\n", "no preset has a GPU called 'z900'"),
        ("version,gpu,benchmark,latency_us\n2,h200,launches,5\n", "version"),
    ],
)
def test_bad_measurements_are_refused_by_name(tmp_path, text, message):
    (table := tmp_path / "rows.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        calibrate([table], output=tmp_path / "p.toml")
    assert not (tmp_path / "p.toml").exists()


def test_rows_that_name_no_system_are_not_silently_given_one(tmp_path):
    (table := tmp_path / "rows.csv").write_text(
        "devices,tokens,dims,strategy,latency_us\n1,128,64-64,single,5\n"
    )
    result = calibrate([table], output=tmp_path / "p.toml")
    assert any("No system is named" in note for note in result.notes)


def test_the_profile_never_overwrites_the_measurements(tmp_path):
    table = write_rows(tmp_path / "rows.csv", BASE, shapes=SHAPES[:1])
    with pytest.raises(InputError, match="overwrite"):
        calibrate([table], output=table)
