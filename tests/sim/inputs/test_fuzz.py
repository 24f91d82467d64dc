"""Whatever a parser is given, it returns or raises InputError. Set CTAFLOW_FUZZ_ROUNDS for a longer run."""

import os
import random
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import typed, values
from ctaflow.sim.inputs.cases import read_cases
from ctaflow.sim.inputs.columns import CASE_COLUMNS
from ctaflow.sim.inputs.models import load_model, read_decoder
from ctaflow.sim.inputs.nccl_log import read_nccl_log
from ctaflow.sim.inputs.profiles import load_system, save_profile
from ctaflow.sim.inputs.tables import csv_text, read_table

ROUNDS = int(os.environ.get("CTAFLOW_FUZZ_ROUNDS", 200))
SAMPLES = Path(__file__).parents[2] / "stored" / "62e6e9c" / "typed"
PIECES = [
    *"\"',;.=#-[]{}:\\~ \t\n\r\0\ufeff²µ\u0663",
    *("0", "-1", "nan", "inf", "NaN", "Infinity", "1e999", "1e308x", "2x", "16k", "1,5", "1,234", "1.000"),
    *("null", "true", "[]", "{}", "[[1]]", "[{}]", "2020-01-01", '""', '"""', '{"a":1}', "{a=1}"),
    *("9" * 400, "9" * 5000, "0x" + "f" * 5000, "a" * 300, "2^99"),
    *('"gpt2"', '"lfm2"', '"t5"', '"qwen"', '"dinov2"', '"chatglm"', '"text_config"', '"architectures"'),
]
CONFIG = """{"model_type": "llava", "architectures": ["A"], "text_config": {
"model_type": "mpt", "d_model": 64, "expansion_ratio": 4, "no_bias": true, "hidden_act": "silu",
"intermediate_size": null, "moe_intermediate_size": null, "num_experts": 4,
"quantization_config": {"quant_method": "awq"}, "ffn_config": {"ffn_act_fn": {"name": "a"}}}}"""
DECODER = """{"model_type": "qwen2_moe", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
"num_attention_heads": 16, "head_dim": 8, "use_sliding_window": true, "mlp_only_layers": [0], "vocab_size": 9,
"layer_types": ["sliding_attention", "full_attention"], "architectures": ["Qwen2MoeForCausalLM"],
"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 32, "mscale": 1, "rope_theta": 100},
"quantization_config": {"ignore": ["a", "re:.*b", "c*"], "a": {"targets": ["Linear"],
"weights": {"type": "float", "num_bits": 8}, "input_activations": {"type": "float", "num_bits": 8}}}}"""
PARAMS = """{"dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 64, "sliding_window": [null, 8],
"vocab_size": -1, "yarn": {"factor": 2, "beta": 32}, "moe": null, "use_scaled_rope": false}"""
JSON_LOG = """{"args": ["all_reduce_perf"], "config": {"nthreads": 1, "ngpus": 2, "devices": [{"rank": 0}]},
"results": [{"size": 1024, "root": "-1", "out_of_place": {"time": 10.2, "alg_bw": 0.1, "bus_bw": 0.1}}]}"""
LOG = """# all_reduce_perf
# nThread 1 nGpus 2
#  Rank 0 Group 0 Pid 1 on a device 0 [0x1] NVIDIA H200
#  Rank 1 Group 0 Pid 1 on a device 1 [0x2] NVIDIA H200
# size count type redop root time algbw busbw #wrong
1024 512 half sum -1 10.2 0.10 0.10 0
2048 1024 half sum -1 10.4 0.20 0.20 0
"""


def table_reads_back(path):
    table = read_cases(path)
    printed = path.with_name("printed.csv")
    printed.write_text(csv_text(table.columns, (row.cells for row in table.rows)), encoding="utf-8")
    assert [row.case for row in succeeding(read_cases, printed).rows] == [row.case for row in table.rows]
    return [row.latency_us for row in table.rows]


def profile_reads_back(path):
    system = load_system(path)
    save_profile(system, saved := path.with_name("saved.toml"))
    again = succeeding(load_system, saved)
    assert all(again[key] == system[key] for key in typed.parameters())


def succeeding(reader, path):
    try:
        return reader(path)
    except InputError as error:
        pytest.fail(f"what ctaflow wrote does not read back: {error}")


def damaged(text, rng):
    words = re.findall(r'"\w+"|\w+|\W', text)
    for _ in range(rng.choice((1, 1, 2, 4))):
        start = rng.randrange(len(words))
        words[start : start + rng.choice((0, 1, 1, 1, 3))] = [
            rng.choice(rng.choice((PIECES, PIECES, words, [""])))
        ]
    return "".join(words)


@pytest.mark.parametrize(
    ("reader", "text"),
    [
        (table_reads_back, (SAMPLES / "cases.csv").read_text().partition("\n")[2]),
        (table_reads_back, "tokens;launch_us;note\n16.384;1,5;a\n8;;b\n"),
        (profile_reads_back, (SAMPLES / "profile.toml").read_text().partition("\n")[2]),
        (load_model, CONFIG),
        (read_decoder, DECODER),
        (read_decoder, PARAMS),
        (read_nccl_log, LOG),
        (read_nccl_log, JSON_LOG),
    ],
    ids=["table", "table with semicolons", "profile", "config", "decoder", "params", "log", "JSON log"],
)
def test_a_damaged_file(tmp_path, monkeypatch, reader, text):
    monkeypatch.setitem(
        sys.modules, "huggingface_hub", None
    )  # a damaged path must not be looked up as a name
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    path, rng, accepted = tmp_path / "damaged", random.Random(1), 0
    for _ in range(ROUNDS):
        path.write_bytes(damaged(text, rng).encode())
        with suppress(InputError):
            reader(path)
            accepted += 1
    assert 0 < accepted < ROUNDS


def test_a_damaged_value():
    parsers = [lambda text, name=name: CASE_COLUMNS[name](name, text) for name in CASE_COLUMNS]
    parsers += [lambda text, each=each: each.read(text, 1) for each in typed.parameters().values()]
    rng, accepted = random.Random(1), 0
    for _ in range(ROUNDS * 10):
        with suppress(InputError):
            rng.choice(parsers)("".join(rng.choices([*PIECES, "1", "8", "x", "k"], k=rng.randint(1, 3))))
            accepted += 1
    assert 0 < accepted < ROUNDS * 10


@given(st.integers(1, 10**12), st.sampled_from(["", ",", " ", "_", "'"]))
def test_any_count_with_any_grouping(count, mark):
    assert values.count("it", f"{count:,}".replace(",", mark)) == count


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_number_as_python_prints_it(number):
    assert values.number("it", repr(number)) == number


@given(st.text("ab=+-@'\",;\t\n #", max_size=8).map(str.strip))
def test_any_name_survives_a_table(tmp_path, name):
    path = tmp_path / "table.csv"
    path.write_text(csv_text(["source", "tokens"], [{"source": name, "tokens": 1}]))
    assert [row.cells for row in read_table(path, ["source", "tokens"]).rows] == [
        {"source": name, "tokens": "1"}
    ]
