import csv
import io
from dataclasses import replace

import pytest

from ctaflow.sim.case import Case, Settings
from ctaflow.sim.errors import InputError
from ctaflow.sim.graph.workload import Workload
from ctaflow.sim.hardware.timing import Timing
from ctaflow.sim.inputs.cases import read_cases
from ctaflow.sim.inputs.cells import case_from_cells, cells_from_case, command_line
from ctaflow.sim.inputs.profiles import load_system
from ctaflow.sim.inputs.tables import csv_line, csv_text

TABLE = """system,devices,sms,tokens,dims,activation,strategy,chunk_rows,tile,launch,launch_us,latency_us
hgx-h100,2,64,1024,2048-2048-2048,,pipeline,,128x256x64,,,1.125
hgx-h200,4,,16384,4096-14336-4096,swiglu,microbatch,2048,,eager,7.5,3826.5
"""
CASES = [
    Case(
        Workload(1024, (2048,) * 3),
        load_system("hgx-h100"),
        sms=64,
        settings=Settings("pipeline", tile=(128, 256, 64)),
    ),
    Case(
        Workload(16384, (4096, 14336, 4096), "swiglu"),
        load_system("hgx-h200"),
        devices=4,
        settings=Settings("microbatch", chunk_rows=2048),
        timing=Timing(launch="eager", launch_us=7.5),
    ),
]
LLAMA = '{"model_type": "llama", "hidden_size": 64, "intermediate_size": 256}'

SPREADSHEET_FORMS = {
    "semicolons and decimal commas": TABLE.replace(",", ";").replace(".", ","),
    "points between thousands": TABLE.replace(",", ";").replace(".", ",").replace("16384", "16.384"),
    "commas between thousands": TABLE.replace("3826.5", '"3,826.5"').replace("16384", '"16,384"'),
    "tabs": TABLE.replace(",", "\t"),
    "a separator line": "sep=;\n" + TABLE.replace(",", ";"),
    "a padded title": "Tokens against latency,,,,,,,,,,,\n,,,,,,,,,,,\n" + TABLE,
    "spaces round cells": TABLE.replace(",", " , "),
    "empty margins": "".join(f",{line},,\n" for line in TABLE.splitlines()),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in TABLE.splitlines()),
    "worded names": TABLE.replace("chunk_rows", "Chunk Rows").replace("latency_us", "Latency (µs)"),
    "marks for empty cells": TABLE.replace(",,pipeline,,", ",-,pipeline,N/A,"),
    "counts as floats": TABLE.replace(",64,", ",64.0,"),
    "a row of units": TABLE.replace("\n", "\n,-,-,-,,,,-,,,(us),(us)\n", 1),
    "comments and the header again": f"# made today\n{TABLE}# more\n{TABLE.splitlines()[0]}\n",
}


def as_csv(table):
    return csv_text(table.columns, (row.cells for row in table.rows))


def check_table(path):
    table = read_cases(path)
    assert [row.case for row in table.rows] == CASES
    assert [row.latency_us for row in table.rows] == [1.125, 3826.5]
    return table


def test_a_table_however_it_was_saved(write, resave):
    check_table(write(resave(TABLE)))


@pytest.mark.parametrize("form", SPREADSHEET_FORMS)
def test_a_table_from_a_spreadsheet_prints_so_that_it_reads_back(write, form):
    table = check_table(write(SPREADSHEET_FORMS[form]))
    assert table.columns == tuple(TABLE.splitlines()[0].split(","))
    check_table(write(as_csv(table)))


def test_a_plain_table_prints_as_it_was(write):
    assert as_csv(read_cases(write(TABLE))) == TABLE


def test_no_cells_give_the_papers_case():
    assert case_from_cells({}) == Case(
        Workload(16384, (8192, 8192, 8192)), load_system("paper-b200"), devices=2
    )


def test_a_measurement_never_touches_the_case(write):
    rows = read_cases(write("tokens,latency_us,source\n8,5,a\n8,garbage,b\n8,-1,\n")).rows
    assert rows[0].case == rows[1].case == rows[2].case
    for row in rows[1:]:
        with pytest.raises(InputError, match=f"line {row.line}: latency_us"):
            _ = row.latency_us


def test_options_fill_the_gaps_and_are_printed(write):
    path = write("tokens,devices,set\n8,,gpu.sms=100\n,1,\n")
    table = read_cases(path, {"tokens": "1k", "system": "hgx-h100", "set": ["gpu.sms=90", "node.gpus=4"]})
    assert [
        (row.case.workload.tokens, row.case.devices, row.case.system.overrides) for row in table.rows
    ] == [
        (8, 2, {"gpu.sms": 100, "node.gpus": 4}),
        (1024, 1, {"gpu.sms": 90, "node.gpus": 4}),
    ]
    assert [row.case for row in read_cases(write(as_csv(table))).rows] == [row.case for row in table.rows]


def test_a_model_and_a_profile_are_found_beside_the_table(write):
    write(LLAMA, "lab/tiny/config.json")
    write('base = "hgx-h100"\ngpu.sms = 99', "lab/node.toml")
    table = read_cases(
        write("system,model,dims\nnode.toml,tiny,\n,label,8-8\n", "lab/t.csv"), {"dims": "16-16"}
    )
    model, labelled = (row.case for row in table.rows)
    assert (model.workload.dims, model.io_in_effect, model.system.gpu.sms) == (
        (64, 256, 64),
        "replicated",
        99,
    )
    assert (labelled.workload.dims, labelled.io_in_effect) == ((8, 8), "native")
    assert table.notes[:2] == (
        "Line 2: --dims doesn't apply, as the row gives its widths in another way.",
        "Line 3: Beside dims, the model is only a label.",
    )


def test_a_parameter_is_a_column_too(write):
    assert read_cases(write("tokens;link.latency_us\n8;2,5\n")).rows[0].case.system.link.latency_us == 2.5


@pytest.mark.parametrize(
    "name", ["note", "id", "title", "group", "kernel_us", "x_token", "base", "type", "gpu"]
)
def test_a_column_of_the_users_own_is_kept(write, name):
    table = read_cases(write(text := f'tokens,{name}\n8,"a, ""b"""\n'))
    assert as_csv(table) == text
    assert (name in table.notes[0]) != name.startswith("x_")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("token", "tokens"),
        ("toknes", "tokens"),
        ("dins", "dims"),
        ("stratgy", "strategy"),
        ("gpus_used", "devices"),
        ("group", "groups"),
        ("latency_ms", "latency_us"),
        ("gpu.smss", "gpu.sms"),
    ],
)
def test_a_near_miss_of_a_column_is_never_ignored(write, name, meant):
    with pytest.raises(InputError, match=f"Did you mean '{meant}'"):
        read_cases(write(f"system,{name}\nhgx-h100,4\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tokens,strategy\n8,tp\n\n8,pipline", "line 4: unknown strategy 'pipline'. Did you mean 'pipeline'"),
        ("tokens,system\n8,hgx-h2000", "line 2: unknown system 'hgx-h2000'. Did you mean 'hgx-h200'"),
        ("tokens,devices\n0,1", "line 2: tokens must be"),
        ("tokens,devices\n8,NaN", "line 2: devices must be"),
        ("tokens,dims\n8,100-100", "line 2: the width 100"),
        ("tokens;launch_us\n8;1,234", "line 2: launch_us is '1,234', which is ambiguous"),
        ('tokens,launch_us\n8,"1,234"', "line 2: launch_us is '1,234', which is ambiguous"),
        ("tokens;devices\n8.000;1", "line 2: tokens is '8.000', which is ambiguous"),
        ("tokens,launch_us\n8,1,5", "line 2: 3 cells under a header of 2"),
        ('tokens,source\n8,"open\n16,b\n', "line 2: a quote opens here and never closes"),
        ("tokens,Tokens\n8,16", "line 1: the column 'tokens' is given twice"),
        ("tokens,dims\n8,8-8\ntokens,dims,devices\n8,8-8,1", "line 3"),
        ("version,tokens\n2,8", "line 2: this is format version 2"),
        ("tokens,dims\n", "no rows"),
        ("8,8-8\n", "no header"),
        ("", "no header"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(write, text, message):
    with pytest.raises(InputError, match=f"cases.csv.*{message}"):
        read_cases(write(text, "cases.csv"))


def test_the_default_system_is_never_taken_in_silence(write):
    path = write("system,tokens\nhgx-h100,8\n,8\n,16")
    assert "lines 3, 4, so it is paper-b200" in read_cases(path).notes[-1]
    assert "paper-b200" not in " ".join(read_cases(path, {"system": "hgx-h200"}).notes)


def test_best_leaves_a_setting_to_the_planner_despite_an_option(write):
    path = write("tokens,strategy,chunk_rows\n8,Best,auto\n8,,")
    table = read_cases(path, {"strategy": "tp", "chunk_rows": 64})
    assert [row.case.settings.given() for row in table.rows] == [{}, {"strategy": "tp", "chunk_rows": 64}]


def test_a_row_that_is_cut_short_gets_a_note(write):
    assert "line 3" in read_cases(write("tokens,dims\n8,8-8\n16")).notes[0]


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-A1", "@SUM(A1)"])
def test_a_formula_stays_text_and_reads_back(write, name):
    printed = as_csv(read_cases(write(f"tokens,{name},source\n8,-1.5,{name}\n")))
    assert list(csv.reader(io.StringIO(printed))) == [
        ["tokens", f"'{name}", "source"],
        ["8", "-1.5", f"'{name}"],
    ]
    assert read_cases(write(printed)).rows[0].source == name


def test_a_formula_behind_a_semicolon_is_quoted():
    assert csv_line(["a;=1+1", None]) == '"a;=1+1",""\n'


def test_cells_give_their_case_again(write):
    model = {"model": str(write(LLAMA)), "residual": False, "activation": "gelu", "blocks": 3, "io": "first"}
    stack = {
        "dims": "64-128-64",
        "bias": "yes",
        "norm": "rms",
        "dtype": "fp8",
        "duty": "looped",
        "repeats": 5,
    }
    for case in (*CASES, case_from_cells(model), case_from_cells(stack | {"link.switch_multicast": "no"})):
        assert case_from_cells(cells_from_case(case)) == case


def test_a_model_that_no_longer_gives_the_widths_is_spelt_out(write):
    case = case_from_cells({"model": str(write(LLAMA))})
    cells = cells_from_case(replace(case, workload=replace(case.workload, dims=(64, 64, 64))))
    assert "model" not in cells
    assert {
        "dims": "64-64-64",
        "activation": "swiglu",
        "norm": "rms",
        "io": "replicated",
    }.items() <= cells.items()


def test_a_model_and_dims_conflict(write):
    with pytest.raises(InputError, match="model and dims"):
        case_from_cells({"model": str(write(LLAMA)), "dims": "8-8"})


def test_the_command_for_a_case():
    assert command_line(CASES[0]) == (
        "ctaflow run --system hgx-h100 --devices 2 --sms 64 --tokens 1024 --dims 2048-2048-2048 "
        "--strategy pipeline --tile 128x256x64"
    )
