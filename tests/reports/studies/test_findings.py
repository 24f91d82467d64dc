import json
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from ctaflow.reports import Sweep
from ctaflow.reports.figures.canvas import render_chart
from ctaflow.reports.palette import STRATEGY_COLOURS, rgb, tint
from ctaflow.reports.studies.findings import effects
from ctaflow.reports.studies.outcome import Outcome
from ctaflow.reports.studies.reading import load_study
from ctaflow.sim.plan.estimate import TERMS
from ctaflow.sim.planner.intervals import Uncertainty
from ctaflow.sim.strategies import STRATEGIES

TILING = {"split": "layers", "tile": "128x256x64", "band": 1, "release": "row"}
STUDY = """
dims = "256-256-256"
[axes]
tokens = [100, 400, 1600]
link.latency_us = [1, 4]
strategy = ["tp", "pipeline"]
"""


@pytest.fixture
def made_up(study_file):
    """A sweep whose latencies are a function of its rows' cells, with intervals of 5%."""

    settings = {name: {} for name in STRATEGIES} | {"pipeline": TILING, "hybrid": TILING}
    settings |= {"microbatch": {"chunk_rows": 128, "handoff": "copy"}, "tp_overlap": {"chunk_rows": 128}}

    def make(latency_us, text=STUDY, fits=lambda cells: True):
        study, outcomes = load_study(study_file(text)), {}
        for point in study.points():
            cells = study.cells_at(point)
            terms_us = dict.fromkeys(TERMS, 0.0) | {"link": latency_us(cells)}
            outcomes[point] = Outcome(
                "ok",
                settings=settings[cells["strategy"]],
                latency_us=latency_us(cells),
                terms_us=terms_us,
                band=0.2,
                uncertainty=Uncertainty(pair_error=0.05),
                fits=fits(cells),
            )
        return Sweep(study=study, outcomes=outcomes, csv=Path("x.csv"), resumed=0, backup=None)

    return make


def crossing(cells):
    """The pipeline's time is fixed, and TP's reaches it at 800 tokens, or at 200 with the longer latency."""
    return (
        800.0 if cells["strategy"] == "pipeline" else int(cells["tokens"]) * float(cells["link.latency_us"])
    )


def drawn(sweep, name):
    figure = Figure()
    next(chart for chart in sweep.report().charts if chart.name == name).draw(figure)
    return figure


def test_a_crossover_is_placed_between_its_points(made_up, printed):
    sweep = made_up(crossing)
    found = [(c.axis.name, dict(c.where), c.before, c.after, round(c.at)) for c in sweep.crossovers]
    assert found == [
        ("tokens", {"link.latency_us": "1"}, "tp", "pipeline", 800),
        ("tokens", {"link.latency_us": "4"}, "tp", "pipeline", 200),
        ("link.latency_us", {"tokens": "400"}, "tp", "pipeline", 2),
    ]
    assert "~800 (400–1600)" in printed(sweep.report(), 80)
    assert json.loads(sweep.report().to_json())["crossovers"][0]["between"] == [400, 1600]


def test_what_does_not_fit_never_wins(made_up):
    sweep = made_up(crossing, fits=lambda cells: cells["strategy"] == "pipeline" or cells["tokens"] == "100")
    assert [contest.winner for contest in sweep.contests.values()] == ["tp"] * 2 + ["pipeline"] * 4
    assert [crossover.at for crossover in sweep.crossovers] == [None, None]


def test_a_lead_within_its_interval_is_a_tie_and_is_drawn_pale(made_up):
    sweep = made_up(
        lambda cells: 100 if cells["strategy"] == "tp" else {"100": 104, "400": 97}.get(cells["tokens"], 80)
    )
    assert [crossover.within_band for crossover in sweep.crossovers] == [True, True]
    tp, pipeline = STRATEGY_COLOURS["tp"], STRATEGY_COLOURS["pipeline"]
    cells = drawn(sweep, "winners").axes[0].images[0].get_array()
    assert cells[0].tolist() == [rgb(tint(tp, 0.35)), rgb(tint(pipeline, 0.35)), rgb(pipeline)]


def test_an_effect_is_given_for_the_hardware_and_not_for_the_size_of_the_work(made_up):
    sweep = made_up(crossing)
    assert [(e.axis.name, e.least, e.most) for e in effects(sweep.study, sweep.contests)] == [
        ("link.latency_us", 0, 3)
    ]


def test_curves_hold_each_time_over_the_fastest(made_up):
    lines = drawn(made_up(crossing), "curves").axes[1].lines
    curves = {line.get_color(): list(line.get_ydata()) for line in lines}
    assert curves == {STRATEGY_COLOURS["tp"]: [0, 100, 700], STRATEGY_COLOURS["pipeline"]: [100, 0, 0]}


def test_a_verdict_counts_sure_wins_and_names_what_would_settle_the_rest(made_up):
    pipeline_us = {"100": 101, "400": 97, "1600": 80}
    data = (
        made_up(lambda cells: 100 if cells["strategy"] == "tp" else pipeline_us[cells["tokens"]])
        .report()
        .data
    )
    assert data["verdict"].startswith("pipeline wins at 2 of 6 points.")
    assert "20.0% less time (90% interval: 15.9% to 23.9%) than tp" in data["verdict"]
    assert "--tokens 400" in data["deciding_command"]
    assert data["deciding_command"].endswith("--strategy pipeline,tp --measure")


def test_the_times_are_drawn_in_each_strategys_colour(made_up):
    lines = drawn(made_up(crossing), "times").axes[1].lines
    curves = {line.get_color(): list(line.get_ydata()) for line in lines}
    assert curves == {STRATEGY_COLOURS["tp"]: [400, 1600, 6400], STRATEGY_COLOURS["pipeline"]: [800] * 3}


@pytest.mark.parametrize(
    "text",
    [
        "[axes]\ntokens = [64]",
        "strategy = 'tp'\n[axes]\nlink.background_share = [0, 0.5]\n[variants]\n'_$a^{$' = {}\nb = {}",
        "[axes]\nio = ['first', 'native']\nlink.latency_us = [1, '2x']",
    ],
)
def test_a_study_of_any_shape_can_be_drawn(made_up, text):
    sweep = made_up(lambda cells: 10.0 + len(str(cells)) * 7 % 13, text)
    charts = [chart for chart in sweep.report().charts if chart.name in ("winners", "curves", "times")]
    assert len(charts) >= 2
    for chart in charts:
        assert render_chart(chart, "svg").startswith(b"<?xml")


def test_a_study_where_nothing_fits_says_so(made_up, printed):
    assert "No point gave a result" in printed(made_up(crossing, fits=lambda cells: False).report())
