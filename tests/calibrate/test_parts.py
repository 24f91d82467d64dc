"""Rows that time attention alone, or one GEMM with its collective."""

import pytest

from ctaflow.calibrate import validate
from ctaflow.calibrate.measurements import read_measurements
from ctaflow.calibrate.parts import trial_of
from ctaflow.sim.errors import InputError
from ctaflow.sim.geometry import Span
from ctaflow.sim.planner import resolve

ATTENTION = "system,heads,kv_heads,head_dim,tokens,latency_us\n"
GEMM = "system,devices,pattern,implementation,m,n,k,latency_us\n"


@pytest.mark.parametrize(
    ("text", "operations"),
    [
        (ATTENTION + "hgx-h200,32,8,128,4096,250", {"CudnnAttention"}),
        (GEMM + "hgx-h100,4,ag_gemm,unfused,4096,8192,4096,250", {"Collective", "CublasGemm"}),
        (GEMM + "hgx-h100,4,gemm_rs,unfused,4096,8192,4096,250", {"Collective", "CublasGemm"}),
    ],
)
def test_a_part_is_predicted_by_its_own_operations(tmp_path, text, operations):
    (table := tmp_path / "rows.csv").write_text(text)
    (row,) = read_measurements([table]).cases
    plan = trial_of(resolve(row.case), row.part).plan
    assert {type(op).__name__ for op in plan.operations.values()} == operations
    if row.part != "attention":
        assert (
            sum(node.flop(Span(0, 4096)) for op in plan.operations.values() for node in op.nodes)
            == 2 * 4096 * 8192 * 4096
        )
    assert [checked.part for checked in validate(table).rows] == [row.part]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ATTENTION + "hgx-h200,32,5,128,4096,250", "line 2: 32 heads can't share 5"),
        (ATTENTION + ",32,8,128,4096,250", "names no system"),
        (GEMM + "hgx-h100,1,ag_gemm,unfused,4096,8192,4096,250", "one device has no collective"),
    ],
)
def test_bad_rows_are_refused_by_name(tmp_path, text, message):
    (table := tmp_path / "rows.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_measurements([table])
