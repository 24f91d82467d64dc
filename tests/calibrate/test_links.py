"""Slow rows must slow every collective and transfer, and healthy rows must change none."""

from dataclasses import replace
from itertools import groupby

import pytest

from ctaflow.calibrate import calibrate
from ctaflow.calibrate.links import LATENCY, LINK_KEYS, RATE, fit_links
from ctaflow.calibrate.measurements import SHIPPED, Measurements, read_measurements
from ctaflow.calibrate.wiring import preset_of
from ctaflow.sim import Case, Settings, Workload, load_model, load_system
from ctaflow.sim.ops.collective import nccl_us
from ctaflow.sim.planner import latency_us
from ctaflow.sim.planner.evidence import evidence

H200 = load_system("hgx-h200")
SIZES = [2**power for power in range(10, 32)]
HEALTHY = read_measurements([SHIPPED / "nccl.csv"]).others


def bus_factor(op, ranks):
    return {"all_reduce": 2 - 2 / ranks, "sendrecv": 1, "broadcast": 1}.get(op, 1 - 1 / ranks)


def log(op, ranks, time_us, sizes=SIZES, gpu="H200"):
    lines = [f"# Collective test starting: {op}_perf"]
    lines += [f"# Rank {rank} Pid 1 on node device {rank} [0x1] NVIDIA {gpu}" for rank in range(ranks)]
    lines.append("# size count type redop root time algbw busbw #wrong")
    for size in sizes:
        algbw = size / time_us(size) / 1e3
        rates = f"{algbw:.2f} {algbw * bus_factor(op, ranks):.2f}"
        lines.append(f"{size} {size // 2} half sum -1 {time_us(size):.2f} {rates} 0")
    return "\n".join(lines) + "\n"


def log_at(op, ranks, bus_gb_s, start_us=20, **others):
    """A log whose busbw tends to `bus_gb_s`. It owes nothing to the models."""
    return log(op, ranks, lambda size: start_us + size * bus_factor(op, ranks) / bus_gb_s / 1e3, **others)


def log_of(system, op, ranks):
    return log(op, ranks, lambda size: nccl_us(system, op, ranks, size), gpu=system.gpu.model.upper())


@pytest.fixture
def fit(tmp_path):
    def fit(text, base=None):
        (tmp_path / "job.log").write_text(text)
        result = calibrate(
            tmp_path / "job.log", output=tmp_path / f"from-{base and base.name}.toml", base=base
        )
        return replace(result, system=load_system(result.profile))

    return fit


def decoder(name, system, settings, tokens=8192, **others):
    workload = replace(load_model(name, tokens, scope="layer"), blocks=2)
    return Case(workload, system, devices=8, settings=settings, **others)


def users_of_links(system):
    """Cases whose time is mostly that of one way to cross the links."""
    mlp = Workload(8192, (1024, 8192, 1024))
    return {
        "multimem": decoder("llama-3.1-8b", system, Settings("tp"), tokens=1024),
        "NCCL": Case(Workload(8192, (8192, 1024, 8192)), system, devices=8, settings=Settings("tp")),
        "all-to-all": decoder("qwen3-30b-a3b", system, Settings("context", expert_split="expert")),
        "tile stores": Case(
            mlp, system, settings=Settings("pipeline", split="layers", tile=(128, 256, 64), band=4)
        ),
        "copies": Case(
            mlp, system, settings=Settings("microbatch", split="layers", chunk_rows=2048, handoff="copy")
        ),
    }


@pytest.mark.parametrize("engine", ["des", "analytic"])
def test_a_slow_all_reduce_adds_its_time_to_each_of_a_decoders_sums(fit, engine):
    slow = fit(log_at("all_reduce", 8, 100)).system
    healthy_us, slow_us = (
        latency_us(decoder("llama-3.1-70b", system, Settings("tp")), engine) for system in (H200, slow)
    )
    size = 8192 * 8192 * 2
    added_us = 20 + size * 1.75 / 100e3 - nccl_us(H200, "all_reduce", 8, size)
    assert slow_us - healthy_us == pytest.approx(4 * added_us, rel=0.06)
    assert RATE in evidence(decoder("llama-3.1-70b", slow, Settings("tp"))).summary


@pytest.mark.parametrize("engine", ["des", "analytic"])
@pytest.mark.parametrize("user", users_of_links(H200))
def test_everything_that_crosses_links_is_as_slow_as_on_the_node_that_wrote_the_log(fit, user, engine):
    truth = H200.varied({RATE: 60.0})
    fitted = fit(log_of(truth, "all_gather", 4)).system
    healthy_us, true_us, fitted_us = (
        latency_us(users_of_links(s)[user], engine) for s in (H200, truth, fitted)
    )
    assert true_us > 1.3 * healthy_us
    assert fitted_us == pytest.approx(true_us, rel=0.02)


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("op", ["all_gather", "reduce_scatter", "alltoall", "sendrecv", "broadcast"])
def test_any_collective_shows_the_rate(fit, op, ranks):
    """Where no row is shipped, a healthy link gives 370 GB/s, by NVIDIA/nccl-tests issue 212."""
    rows = (row for row in HEALTHY if (row.gpu, row.op, row.ranks) == ("h200", op, ranks))
    healthy_gb_s = max(
        (row.bytes * bus_factor(op, ranks) / row.latency_us / 1e3 for row in rows), default=370
    )
    within = 0.2 if op == "broadcast" else 0.12
    assert fit(log_at(op, ranks, 100)).system[RATE] == pytest.approx(450 * 100 / healthy_gb_s, rel=within)


@pytest.mark.parametrize("preset", ["hgx-h100", "hgx-h200", "h100-direct", "hgx-b200", "gb200-nvl72"])
@pytest.mark.parametrize(("rate", "latency"), [(0.25, 1), (0.85, 1), (1, 6), (0.5, 4)])
def test_the_rate_and_the_latency_are_told_apart(fit, preset, rate, latency):
    base = load_system(preset)
    truth = base.varied({RATE: base[RATE] * rate, LATENCY: base[LATENCY] * latency})
    fitted = fit(log_of(truth, "all_reduce", 4), base).system
    assert [fitted[key] for key in LINK_KEYS] == pytest.approx([truth[key] for key in LINK_KEYS], rel=0.03)


@pytest.mark.parametrize("op", ["all_reduce", "alltoall"])
def test_a_long_wait_at_the_full_rate_slows_a_short_prompt(fit, op):
    fitted = fit(log_at(op, 8, 470 if op == "all_reduce" else 350, start_us=150)).system
    healthy_us, slow_us = (
        latency_us(decoder("llama-3.1-8b", system, Settings("tp"), tokens=128)) for system in (H200, fitted)
    )
    assert fitted[RATE] == H200[RATE]
    assert 50 < (slow_us - healthy_us) / 4 < 150


def test_one_large_size_shows_the_rate_and_leaves_the_latency(fit):
    fitted = fit(log_at("all_gather", 8, 100, sizes=[2**30])).system
    assert (115 < fitted[RATE] < 140, fitted[LATENCY]) == (True, H200[LATENCY])


def test_runs_that_avoid_the_bad_link_do_not_outvote_the_one_that_meets_it(fit):
    slow = log_at("all_reduce", 8, 100)
    healthy = "".join(log_of(H200, op, ranks) for op in ("all_reduce", "all_gather") for ranks in (2, 4))
    together = fit(healthy + slow)
    assert together.parameters == fit(slow).parameters
    assert "all_gather on 4 ranks show faster links" in " ".join(together.notes)


def test_a_repaired_node_gets_its_rate_back_and_no_more(fit):
    broken = fit(log_at("all_reduce", 8, 100)).system
    repaired = fit(log_of(H200.varied({RATE: 470.0}), "all_gather", 8), broken).system
    assert (broken[RATE] < 100, repaired[RATE], repaired.notes) == (True, 450, ())


def test_a_rate_that_the_user_set_is_kept_and_the_conflict_is_named(fit):
    result = fit(log_at("all_reduce", 8, 100), load_system("hgx-h200", {RATE: 300}))
    assert result.system[RATE] == 300
    assert "stays at 300" in " ".join(result.notes)


@pytest.mark.parametrize(
    "sizes", [slice(None), slice(12), slice(17), slice(14, None), slice(15, 16)], ids=str
)
def test_no_shipped_run_of_a_healthy_node_moves_the_links(sizes):
    for (gpu, *_), rows in groupby(HEALTHY, lambda row: (row.gpu, row.op, row.ranks)):
        run = Measurements(others=list(rows)[sizes])
        assert run.others or gpu in ("a100", "l40s", "rtx-pro-6000")  # Their runs have only seven sizes.
        assert fit_links(preset_of(gpu), run, LINK_KEYS).parameters == (), run.others[0]


def test_another_harness_on_a_healthy_node_does_not_move_the_links():
    rows = read_measurements([SHIPPED / "switch_collectives.csv"])
    assert fit_links(preset_of("h100"), rows, LINK_KEYS).parameters == ()


def test_a_healthy_log_leaves_predictions_where_they_were(fit):
    times = {
        row.bytes: row.latency_us
        for row in HEALTHY
        if (row.gpu, row.op, row.ranks) == ("h200", "all_reduce", 8)
    }
    fitted = fit(
        log("all_reduce", 8, times.get, times) + log_at("alltoall", 8, 330) + log_at("sendrecv", 8, 325)
    ).system
    for user, case in users_of_links(H200).items():
        before_us, after_us = (
            latency_us(replace(case, system=system), "analytic") for system in (H200, fitted)
        )
        assert after_us == pytest.approx(before_us, rel=0.02), user


def test_slow_stores_to_a_peer_slow_the_collectives_too(tmp_path):
    rows = (
        f"h200,peer_{kind},{size},{8 + size / 90e3}" for kind in ("store", "copy") for size in (2**25, 2**28)
    )
    (tmp_path / "micro.csv").write_text("\n".join(["gpu,benchmark,size,latency_us", *rows]))
    assert 100 < calibrate(tmp_path / "micro.csv", output=tmp_path / "p.toml").system[RATE] < 115


@pytest.mark.parametrize(
    ("change", "rate"),
    [
        ({RATE: 100.0}, 100),
        ({"power.top_clock_ghz": 1.0}, 450),
        ({"power.limit_w": 350.0}, 450),
        ({"launch.run_us": 150.0}, 450),
    ],
)
def test_cases_alone_tell_slow_links_from_slow_gpus(tmp_path, change, rate):
    lines = ["system,devices,tokens,dims,strategy,latency_us"]
    for devices, tokens in ((2, 1024), (2, 8192), (4, 4096), (8, 2048), (8, 8192), (8, 16384)):
        case = Case(Workload(tokens), H200.varied(change), devices=devices, settings=Settings("tp"))
        lines.append(f"hgx-h200,{devices},{tokens},8192-8192-8192,tp,{latency_us(case):.1f}")
    (tmp_path / "cases.csv").write_text("\n".join(lines))
    fitted = calibrate(tmp_path / "cases.csv", output=tmp_path / "p.toml").system
    assert fitted[RATE] == pytest.approx(rate, rel=0.05)
