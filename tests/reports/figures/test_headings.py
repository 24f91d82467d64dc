"""Each figure says by itself what it shows, of which workload and system, and where its numbers come from."""

import io
import re

import pytest
from matplotlib.image import imread

from ctaflow.reports import Report, comparison_report, run_report, sweep
from ctaflow.reports.blocks import Chart, Heading, Section
from ctaflow.reports.figures import canvas
from ctaflow.reports.studies.findings import Contest
from ctaflow.reports.studies.outcome import Outcome
from ctaflow.reports.views.sweep_charts import _leaders

SLOW_LINK = """
model = "llama-3.2-1b"
scope = "layer"
system = "hgx-h100"
devices = 4
link.latency_us = 3

[axes]
tokens = [512, 4096]
strategy = ["pipeline", "tp"]

[variants]
"slow" = { link.one_direction_gb_s = 5 }
"slower" = { link.one_direction_gb_s = 2 }
"""


def headings(report):
    return {chart.name: chart.heading for chart in report.charts}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "study.toml").write_text(SLOW_LINK)
    return headings(sweep(folder / "study.toml", out=folder / "rows.csv", engine="analytic", jobs=1).report())


@pytest.mark.parametrize("name", ["ranking", "breakdown", "timeline"])
def test_a_point_of_a_sweep_carries_the_changed_systems_name(swept, name):
    workload, system, variant = swept[name].subject.splitlines()
    rate = {'The variant "slow"': 5, 'The variant "slower"': 2}[variant]
    assert re.match(r"llama-3.2-1b: (512|4,096) tokens through 1 layer", workload)
    assert system.startswith("hgx-h100 with ") and system.endswith(", 4 GPUs")
    assert "link.latency_us=3" in system and f"link.one_direction_gb_s={rate}" in system
    engine = "simulator" if name == "timeline" else "analytical model"
    assert swept[name].origin.startswith(f"Predicted by the {engine}")


@pytest.mark.parametrize("name", ["gains", "curves", "times", "variants"])
def test_a_figure_of_a_whole_sweep_says_what_its_points_share(swept, name):
    assert "layer time" in swept[name].title
    assert swept[name].subject.splitlines()[:2] == [
        "llama-3.2-1b: decoder layers, BF16",
        "hgx-h100 with link.latency_us=3, 4 GPUs, varying link.one_direction_gb_s",
    ]


def test_a_map_of_winners_names_its_contestants_and_the_defaults_that_the_study_left_out(tmp_path):
    study = tmp_path / "study.toml"
    study.write_text(
        "dims = '4096-4096-4096'\n[axes]\nsystem = ['hgx-h100', 'hgx-h200']\n"
        "link.one_direction_gb_s = [1, 400]\nstrategy = ['tp', 'single']"
    )
    winners = headings(sweep(study, out=tmp_path / "rows.csv", engine="analytic", jobs=1).report())["winners"]
    assert winners.title == "The strategy with the lowest latency"
    assert winners.subject.splitlines() == [
        "dims 4096-4096-4096: MLP, 16,384 tokens, BF16",
        "hgx-h100 or hgx-h200, 2 GPUs, varying link.one_direction_gb_s",
        "The strategies are tp and single.",
    ]


def test_every_figure_of_a_comparison_names_its_case(comparison):
    found = headings(comparison_report(comparison))
    assert len({heading.title for heading in found.values()}) == 3
    for heading in found.values():
        assert (
            heading.subject == "MLP, 2,048 tokens, dims 2048-4096-2048, no activation, BF16\nhgx-h200, 4 GPUs"
        )
        assert heading.origin.startswith("Predicted by the simulator")


def test_a_measured_timeline_names_the_gpu_and_is_kept_apart_from_the_predicted_one(
    pipelined, measurement_of
):
    found = headings(run_report(pipelined, measurement_of(pipelined.case, 100.0, trace=pipelined.trace)))
    assert re.match("Top: Measured on .*NVIDIA H200.* Bottom: Predicted", found["timeline"].origin)
    assert found["breakdown"].origin.startswith("Predicted")


def test_a_long_heading_is_drawn_whole_above_the_figure(monkeypatch, tmp_path):
    def draw_heading(figure, heading):
        bounds = real(figure, heading)
        boxes = [
            text.get_window_extent().transformed(figure.dpi_scale_trans.inverted()) for text in figure.texts
        ]
        assert all(
            box.x1 < bounds.x1 and figure.get_figheight() < box.y0 < box.y1 < bounds.y1 for box in boxes
        )
        drawn.extend(word for text in figure.texts for word in text.get_text().split())
        return bounds

    real, drawn = canvas._draw_heading, []
    monkeypatch.setattr(canvas, "_draw_heading", draw_heading)
    texts = (
        "The time to first token " * 9,
        "llama-3.1-70b: 8,192 tokens, BF16, 1,208 TFLOP, " * 6,
        "Predicted",
    )
    chart = Chart("chart", "", lambda figure: figure.subplots(), Heading(*texts))
    Report("", [Section("", [chart])], {}).write_figures(tmp_path)
    assert sorted(drawn) == sorted(" ".join(texts).split())


def test_a_legend_stays_clear_of_the_heading():
    def draw(figure):
        figure.subplots().plot([], color="red", label="a line")
        figure.legend(loc="outside upper center")

    chart = Chart("chart", "", draw, Heading("Title", "Workload\nSystem", "Predicted"))
    picture = imread(io.BytesIO(canvas.render_chart(chart, "png")))
    red_rows, _ = (picture[..., :3] == (1, 0, 0)).all(axis=-1).nonzero()
    heading_rows = len(picture) - canvas._STYLE["figure.figsize"][1] * canvas._STYLE["figure.dpi"]
    assert 0 < heading_rows < red_rows.min()


def test_the_figure_of_variants_shows_a_strategy_that_wins_only_once():
    def contest(*ranking):
        return Contest({name: Outcome("ok") for name in ranking})

    usual = [contest("pipeline", "single", "tp")] * 3
    assert _leaders(usual) == ["pipeline", "single"]
    assert _leaders([*usual, contest("tp", "pipeline", "single")]) == ["pipeline", "tp"]
