from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctaflow.reports.studies.reading import load_study
from ctaflow.sim.errors import InputError, LimitError
from ctaflow.sim.inputs.cells import case_from_cells
from ctaflow.sim.strategies import STRATEGIES

EXAMPLES = sorted((Path(__file__).parents[3] / "examples" / "studies").glob("*.toml"))


def labels(path):
    return {axis.name: [level.label for level in axis.levels] for axis in load_study(path).axes}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tokens = [4096, '1k', 1024]", ["1024", "4096"]),
        ("tokens = { from = 256, to = '1k', factor = 2 }", ["256", "512", "1024"]),
        ("devices = { from = 1, to = 3, factor = 1.2 }", ["1", "2", "3"]),
        ("devices = { from = 2, to = 7, step = 2 }", ["2", "4", "6"]),
        ("link.latency_us = { from = 0.1, to = 0.3, step = 0.1 }", ["0.1", "0.2", "0.3"]),
        ("p99 = { from = '500ms', to = '2s', factor = 2 }", ["0.5s", "1s", "2s"]),
        ("p99 = { from = '1s', to = '2s', step = '500 ms' }", ["1s", "1.5s", "2s"]),
        ("'link.latency_us' = ['2x', '0.5X']", ["0.5x", "2x"]),
        ("link.switch_reduction = [true, false]", ["true", "false"]),
        ("dims = [[64, 128], '64-64']", ["64-128", "64-64"]),
        ("dims = [64, 128]", ["64-128"]),
        ("system = ['HGX-H100', 'hgx-b200']", ["hgx-h100", "hgx-b200"]),
    ],
)
def test_an_axis(study_file, line, expected):
    axis, strategies = labels(study_file(f"[axes]\n{line}")).values()
    assert axis == expected and strategies == list(STRATEGIES)


def test_a_study_as_an_editor_leaves_it_reads_the_same(study_file):
    plain = labels(study_file("[axes]\ntokens = [1024, 2048]\nlink.latency_us = [1.5, 2]\nstrategy = ['tp']"))
    untidy = "\ufeffMy study\r\n\r\n[Axes] \r\n Tokens = [1k; 2k]\r\n"
    untidy += "Link.Latency_us = [1,5; 2]\r\nSTRATEGY = [TP]\r\n"
    assert labels(study_file(untidy)) == plain


def test_a_variant_changes_several_values_and_wins_over_the_top(study_file):
    study = load_study(
        study_file("devices = 2\nstrategy = 'tp'\n[variants]\na = {}\nb = { devices = 4, gpu.sms = 99 }")
    )
    cases = [case_from_cells(study.cells_at(point)) for point in study.points()]
    assert [(case.devices, case.system.gpu.sms) for case in cases] == [(2, 148), (4, 99)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[axes]\ntokns = [1]", "line 2.*Did you mean 'tokens'"),
        ("[axes]\nlink.latncy_us = [1]", "line 2.*Did you mean 'link.latency_us'"),
        ("[axes]\nlatency_us = [1]", "Did you mean 'link.latency_us'"),
        ("[axes]\nstrategy = ['pipline']", "Did you mean 'pipeline'"),
        ("system = 'hgx-h2000'\n[axes]\ntokens = [1]", "line 1.*Did you mean 'hgx-h200'"),
        ("[axis]\ntokens = [1]", "Did you mean 'axes'"),
        ("engine = 'analytical'\n[axes]\ntokens = [1]", "Did you mean 'analytic'"),
        ("version = 2\n[axes]\ntokens = [1]", "version 2"),
        ("tokens = 4", "varies nothing"),
        ("tokens = [1, 2]\n[axes]\ndevices = [1]", "put it under"),
        ("tokens = 4\n[axes]\ntokens = [1]", "line 3.*given twice"),
        ("axes = 3", "must be a table"),
        ("[axes]\ntokens = []", "no values"),
        ("[axes]\ntokens = [0]", "tokens must be"),
        ("[axes]\nlink.latency_us = [nan]", "link.latency_us must be"),
        ("[axes]\nlink.latency_us = ['-2x']", "factor for link.latency_us"),
        ("[axes]\ntokens = { from = 1, to = 9 }", "either step or factor"),
        ("[axes]\ntokens = { from = 9, to = 1, step = 1 }", "backwards"),
        ("[axes]\ntokens = { from = 1, to = 9, step = 0 }", "must be positive"),
        ("[axes]\ntokens = { from = 1, to = 9, factor = 1 }", "above 1"),
        ("[axes]\ntokens = { from = 1, to = 9, stepp = 1 }", "Did you mean 'step'"),
        ("[axes]\ntokens = [1]\n[variants]\na = { tokens = 2 }", "line 4.*can't set tokens"),
        ("[axes]\np99 = { from = 1, to = 2, step = 1 }", "from of p99 must be a time with its unit"),
        ("gpu_hour = 3\n[axes]\ndevices = [1, 2]", "gives gpu_hour.*needs an objective"),
        ("[variants]\na = 2", "must be a table"),
    ],
)
def test_a_fault_is_named(study_file, text, message):
    with pytest.raises(InputError, match=f"study.toml.*{message}"):
        load_study(study_file(text))


@pytest.mark.parametrize(
    "axes",
    [
        "link.latency_us = { from = 1, to = 2, step = 1e-300 }",
        "tokens = { from = 1, to = 200000, step = 1 }\ndevices = [1, 2]",
        "tokens = { from = 1, to = 999, step = 1 }\nband = { from = 1, to = 999, step = 1 }",
    ],
)
def test_too_many_points_are_refused(study_file, axes):
    with pytest.raises(LimitError, match="limit of 1,000,000"):
        load_study(study_file(f"[axes]\n{axes}"))


KEYS = st.sampled_from(
    ["tokens", "dims", "tile", "strategy", "link", "link.latency_us", "protocol.sync", "title", "a"]
)
VALUES = st.recursive(
    st.sampled_from(["1", "-1", "0.5", "1e308", "1e-308", "inf", "true", "'2x'", "'tp'", "''", "1979-05-27"]),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.tuples(inner, inner, st.sampled_from(["step", "factor", "a.b"]), inner).map(
            lambda parts: "{{ from = {}, to = {}, {} = {} }}".format(*parts)
        )
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(KEYS, VALUES).map(" = ".join) | st.sampled_from(["[axes]", "[variants.a]"]), max_size=4
    )
)
def test_any_file_is_read_or_refused_by_name(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "fuzzed.toml"
    path.write_text("\n".join(lines))
    try:
        assert load_study(path).size >= 1
    except InputError as error:
        assert "fuzzed.toml" in str(error)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_every_point_of_a_shipped_study_is_a_case(path):
    study = load_study(path)
    assert len({case_from_cells(study.cells_at(point)) for point in study.points()}) == study.size
