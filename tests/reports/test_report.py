import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from ctaflow.reports import Report
from ctaflow.reports.blocks import Chart, Code, Column, Facts, Heading, Paragraph, Section, Table
from ctaflow.sim.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:The figures' font")

AWKWARD = "[red]<b>$x_{$</b>[/]"
HEADING = Heading(AWKWARD, AWKWARD, AWKWARD)


def report_of(*blocks, data=None):
    return Report("title", [Section("section", blocks)], data or {})


def awkward_chart():
    return Chart("chart", AWKWARD, lambda figure: figure.subplots().set_title(f"{AWKWARD} 模型\x1b"), HEADING)


def test_names_stay_text_in_a_terminal(printed):
    table = Table([Column(AWKWARD, "text")], [[AWKWARD]])
    text = printed(report_of(Paragraph(f"{AWKWARD}\x1b[2J"), Facts({AWKWARD: AWKWARD}), table, Code(AWKWARD)))
    assert text.count(AWKWARD) == 6 and "\x1b" not in text


def test_names_stay_text_in_a_page_and_a_notebook(tmp_path):
    report = report_of(Paragraph(AWKWARD), Table([Column(AWKWARD)], [[AWKWARD]]), awkward_chart())
    report.write_html(tmp_path / "page.html", command=AWKWARD)
    for html in ((tmp_path / "page.html").read_text(), report._repr_html_()):
        assert "<b>" not in html and "&lt;b&gt;" in html


@pytest.mark.parametrize(("format", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_figures_take_any_name_and_come_out_the_same_each_time(tmp_path, format, start):
    first, second = (
        report_of(awkward_chart()).write_figures(tmp_path / name, format=format) for name in "ab"
    )
    assert first == [tmp_path / "a" / f"chart.{format}"]
    assert first[0].read_bytes().startswith(start) and first[0].read_bytes() == second[0].read_bytes()


def test_a_label_that_the_font_lacks_gets_a_warning_and_a_note_in_the_figure(tmp_path):
    def drawn(label):
        chart = Chart("chart", "", lambda figure: figure.subplots().set_xticks([0], [label]), HEADING)
        return report_of(chart).write_figures(tmp_path, format="svg")[0].read_text()

    with pytest.warns(UserWarning, match='"模型 A"'):
        assert "the font lacks" in drawn("模型\nA")
    with warnings.catch_warnings(action="error"):
        assert "the font lacks" not in drawn("µs ±\nλ é")


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'png'"):
        report_of().write_figures(tmp_path, format="pgn")


def test_a_figure_that_fails_leaves_the_old_page(tmp_path):
    (tmp_path / "page.html").write_text("old")
    with pytest.raises(ZeroDivisionError):
        report_of(Chart("chart", "", lambda figure: 1 / 0, HEADING)).write_html(tmp_path / "page.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_json_is_strict():
    data = {"a": np.float64("nan"), "b": np.arange(2), "c": Path("x"), "d": np.bool_(True)}
    assert json.loads(report_of(data=data).to_json()) == {"a": None, "b": [0, 1], "c": "x", "d": True}


def test_a_command_is_never_wrapped(printed):
    command = "ctaflow run " + "--option value " * 20
    assert command.strip() in printed(report_of(Code(command.strip())), 40)


def test_a_narrow_terminal_wraps_text_and_drops_optional_columns_but_keeps_numbers_whole(printed):
    columns = [Column("what", "text"), Column("extra", "name", optional=True), Column("latency µs")]
    report = report_of(Table(columns, [["several short words here", "microbatch", "1,234,567"]]))
    assert "several short words here  microbatch   1,234,567" in printed(report, 80)
    narrow = printed(report, 24)
    assert "1,234,567" in narrow and "microbatch" not in narrow and "words here" in narrow


def test_printing_a_comparison_loads_no_heavy_library():
    script = (
        "import sys; from ctaflow import reports, sim; from ctaflow.sim.inputs.cells import case_from_cells; "
        "case = case_from_cells({'tokens': 128, 'dims': '128-128', 'devices': 1}); "
        "reports.comparison_report(sim.compare(case)).print(); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"matplotlib", "jinja2", "scipy", "loky", "filelock", "ctaflow.runtime"} & set(loaded.split())
