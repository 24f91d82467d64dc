import pytest

from ctaflow.sim import Case, Settings, Workload, load_system, predict


@pytest.mark.parametrize(
    ("sms", "chunk_rows", "misfit"), [(16, 128, True), (64, 512, False), (None, 128, False)]
)
def test_a_baseline_says_where_cublas_suits_its_partition_badly(sms, chunk_rows, misfit):
    settings = Settings("microbatch", split="layers", chunk_rows=chunk_rows, handoff="direct")
    case = Case(Workload(1024, (2048,) * 3), load_system("hgx-h200"), sms=sms, settings=settings)
    notes = predict(case, engine="analytic").notes
    assert any("cuBLAS picks its tiles for the whole GPU" in note for note in notes) == misfit
