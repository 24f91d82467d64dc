"""Notes on a row of a case table, or on a point of a study, reach the user with that row."""

from pathlib import Path

import pytest

TABLE = """model,scope,tokens,devices,strategy,band,launch_us,latency_us
llama-2-7b,layer,512,1,single,,,500
llama-2-7b,layer,8k,1,single,,5,5000
llama-2-7b,layer,512,2,tp,4,,400
"""


@pytest.mark.parametrize("command", ["predict", "validate --tolerance 1000%"])
def test_a_table_gets_its_notes_line_by_line(ctaflow, command):
    Path("t.csv").write_text(TABLE)
    notes = ctaflow(f"{command} --cases t.csv --system hgx-h200 --engine analytic --json").json["notes"]
    for start in (
        "Line 3: The prompt is longer than the 4,096 tokens",
        "Line 3: launch_us has no effect",
        "Line 4: band has no effect on tp",
    ):
        assert sum(note.startswith(start) for note in notes) == 1, notes


def test_a_study_names_the_limit_that_its_longer_prompts_pass(ctaflow):
    Path("s.toml").write_text(
        'engine = "analytic"\nsystem = "hgx-h200"\nmodel = "llama-2-7b"\nscope = "layer"\n'
        'strategy = "tp"\n[axes]\ntokens = [1024, 8192]\n'
    )
    (note,) = ctaflow("sweep s.toml --json").json["notes"]
    assert note.startswith("llama-2-7b: The prompt is longer than the 4,096 tokens")
    assert "4,096" in ctaflow("sweep s.toml").out
