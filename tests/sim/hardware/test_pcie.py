"""A PCIe tree of eight GPUs: two on each switch, and four under each CPU."""

from dataclasses import replace

import pytest
from pytest import approx

from ctaflow.sim import Case, Settings, Workload, load_model, load_system, predict
from ctaflow.sim.des.fabric import fair_shares
from ctaflow.sim.hardware.device import Device
from ctaflow.sim.hardware.link import Link
from ctaflow.sim.ops.collective import nccl_work
from ctaflow.sim.planner.runnable import why_not_run
from ctaflow.sim.planner.trial import Trial

LINK = Link(topology="pcie", one_direction_gb_s=10.0, store_efficiency=1.0, root_share=0.6, socket_share=0.5)
GPUS = [Device(gpu, 100) for gpu in range(8)]


def node(**link):
    given = {"topology": "pcie", "one_direction_gb_s": 32.0, **link}
    return load_system("hgx-h100").varied({f"link.{name}": value for name, value in given.items()})


@pytest.mark.parametrize(
    ("source", "target", "gb_s"), [(0, 1, 10), (1, 2, 6), (3, 0, 6), (3, 4, 5), (7, 6, 10)]
)
def test_a_transfer_is_slower_the_higher_it_climbs(source, target, gb_s):
    assert LINK.route(GPUS[source], GPUS[target], 8).store_bytes_per_us == approx(gb_s * 1e3)


@pytest.mark.parametrize(
    ("transfers", "share"),
    [
        ([(0, 1), (2, 3), (4, 5), (6, 7)], 1),  # Each stays on its switch.
        ([(gpu, (gpu + 1) % 8) for gpu in range(8)], 1),  # A ring takes each uplink once in each direction.
        ([(0, 2), (1, 3)], 1 / 2),
        ([(0, 4), (1, 5), (2, 6), (3, 7)], 1 / 4),
    ],
)
def test_transfers_share_the_uplinks_that_they_take(transfers, share):
    ports = [LINK.ports(GPUS[source], GPUS[target]) for source, target in transfers]
    assert fair_shares(ports) == approx([share] * len(transfers))


@pytest.mark.parametrize(
    ("members", "share"), [((4, 5), 1), ((1, 2), 0.6), ((0, 1, 2, 3), 0.6), ((0, 4), 0.5)]
)
def test_a_ring_goes_at_the_pace_of_its_highest_hop(members, share):
    def link_us(system):
        return nccl_work(system, "all_reduce", len(members), 1e9, members).link_us

    tree, one_switch = node(root_share=0.6, socket_share=0.5), node(gpus_per_switch=8, gpus_per_root=8)
    assert link_us(tree) == approx(link_us(one_switch) / share)


def test_an_exchange_is_bound_by_the_fullest_uplink():
    # Of four ranks, two send 2/3 of their bytes up one link. Of eight, four send 4/7 to the other CPU.
    assert [LINK.exchange_share(8, ranks) for ranks in (2, 4, 8)] == approx([1, 0.6 * 3 / 4, 0.5 * 7 / 16])


@pytest.mark.parametrize(
    "settings",
    [
        Settings("tp"),
        Settings("tp_async"),
        Settings("microbatch", chunk_rows=512, handoff="copy"),
        Settings("pipeline", tile=(128, 256, 64), band=4, release="band"),
    ],
    ids=lambda settings: settings.strategy,
)
def test_both_models_see_the_tree(settings):
    def latency_us(system, engine):
        case = Case(Workload(2048, (2048,) * 5), system, devices=4, settings=settings)
        return predict(case, engine=engine).latency_us

    flat = node(gpus_per_switch=8, gpus_per_root=8)
    assert latency_us(node(), "des") > 1.15 * latency_us(flat, "des")
    assert latency_us(node(), "analytic") == approx(latency_us(node(), "des"), rel=0.1)


def test_only_plans_without_atomics_between_gpus_can_run():
    def reason(strategy, **where):
        case = Case(Workload(1024, (1024,) * 3), node(), settings=Settings(strategy), **where)
        return why_not_run(predict(case, engine="analytic").case)

    assert "atomics" in reason("pipeline")
    assert reason("tp") is None
    assert reason("pipeline", sms=64) is None


def test_the_analytical_model_follows_a_ring_of_tp_groups_through_the_tree():
    """Both groups hand over across the CPUs' link at once, which a ring's three sample layers don't show."""
    workload = replace(load_model("llama-3.1-8b", scope="model", tokens=4096), blocks=16)
    settings = Settings("microbatch", groups=2, split="interleaved", chunk_rows=256, handoff="copy")
    trial = Trial(Case(workload, load_system("pcie-l40s"), devices=8, settings=settings))
    assert trial.latency_us("analytic") == approx(trial.latency_us("des"), rel=0.15)
