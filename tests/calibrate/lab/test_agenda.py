"""The order in which a lab takes its steps."""

from ctaflow.calibrate.bench.steps import Benchmark
from ctaflow.calibrate.lab.agenda import Agenda
from ctaflow.sim import Case, Settings, Workload, load_system


def step(stage, name, strategy=None, ranks=0, expected_s=2.0):
    case = strategy and Case(Workload(), load_system("hgx-h200"), settings=Settings(strategy))
    return Benchmark(stage, "", "", name, list, case, ranks, expected_s)


def order(steps, outcomes=(), seconds=1.0, lost=()):
    agenda, taken = Agenda(steps, 100, lost), ""
    while chosen := agenda.next_step(100):
        taken += chosen.name
        agenda.record(chosen, dict(outcomes).get(chosen.name, "done"), seconds)
    return taken


def test_a_stage_past_its_share_gives_way_to_later_stages_but_not_to_the_rest():
    steps = [*(step("paper", name) for name in "abc"), step("models", "m"), step("rest", "r")]
    assert order(steps) == "abcmr"
    assert order(steps, seconds=15) == "abmcr"


def test_a_failed_step_gets_one_more_try_and_a_hung_one_none():
    steps = [step("paper", "a"), step("paper", "b"), step("paper", "c"), step("rest", "r")]
    assert order(steps, {"a": "failed", "b": "hung"}) == "abcar"


def test_a_strategy_that_keeps_hanging_goes_last():
    steps = [*(step("paper", name, "pipeline", 2) for name in "abc"), step("rest", "r", "tp", 2)]
    assert order(steps, dict.fromkeys("abc", "hung")) == "abrc"


def test_ranks_that_never_start_leave_the_time_to_one_gpu():
    steps = [*(step("links", name, ranks=8) for name in "abcde"), step("rest", "r")]
    assert order(steps, dict.fromkeys("abcde", "hung")) == "abcdre"


def test_a_step_that_an_earlier_run_lost_goes_last():
    assert order([step("paper", "a"), step("rest", "r")], lost={"a"}) == "ra"


def test_a_step_without_its_plan_gives_way_to_any_other():
    agenda = Agenda([step("paper", "a"), step("rest", "r")], 100)
    assert [agenda.next_step(100, unready).name for unready in ({"a"}, {"a", "r"})] == ["r", "a"]


def test_no_step_starts_that_would_not_end_in_time():
    agenda = Agenda([step("models", "long", expected_s=12), step("rest", "short")], 100)
    assert [getattr(agenda.next_step(left_s), "name", None) for left_s in (13, 11, 1)] == [
        "long",
        "short",
        None,
    ]
