"""Which runs of nccl-tests a fit takes."""

import pytest

from ctaflow.calibrate import calibrate
from ctaflow.calibrate.measurements import read_measurements
from ctaflow.sim import InputError, load_system


def log(part="NVIDIA H100 80GB HBM3", ranks=4, hosts=1, gb_s=200):
    lines = ["# Collective test starting: all_reduce_perf"]
    lines += [f"# Rank {rank} Pid 1 on host-{rank % hosts} device 0 [0x1] {part}" for rank in range(ranks)]
    lines.append("# size count type redop root time algbw busbw #wrong")
    for size in (2**24, 2**26, 2**28):
        time_us = 20 + size / gb_s / 1e3
        algbw = size / time_us / 1e3
        lines.append(
            f"{size} {size // 2} half sum -1 {time_us:.1f} {algbw:.2f} {algbw * (2 - 2 / ranks):.2f} 0"
        )
    return "\n".join(lines) + "\n"


@pytest.fixture
def fit(tmp_path):
    def fit(text, base=None):
        (tmp_path / "job.out").write_text(text)
        return calibrate([tmp_path / "job.out"], output=tmp_path / "profile.toml", base=base)

    return fit


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (log(hosts=4, gb_s=25), "on 4 hosts"),
        (log(ranks=16, gb_s=25), "16 ranks"),
        (log("NVIDIA H100 PCIe", gb_s=25), "H100 PCIE, not the SXM part"),
        (log("NVIDIA H100 NVL", gb_s=25), "H100 NVL, not the SXM part"),
        (log(ranks=1), "one rank"),
    ],
    ids=["hosts", "ranks", "PCIe", "NVL", "one rank"],
)
def test_a_run_over_other_links_is_refused_alone_and_left_out_among_others(fit, text, cause):
    with pytest.raises(InputError, match=f"job.out, line .*{cause}"):
        fit(text)
    both = fit(log() + text)
    assert cause in " ".join(both.notes)
    assert both.parameters == fit(log()).parameters != ()


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_gb200_starts_from_its_rack_whose_links_span_hosts(fit, hosts):
    result = fit(log("NVIDIA GB200", hosts=hosts, gb_s=400))
    assert "started from gb200-nvl72" in result.notes[0]
    assert ("2 hosts" in " ".join(result.notes)) == (hosts == 2)


def test_a_superchip_is_not_taken_for_its_gpu(fit):
    with pytest.raises(InputError, match="no preset has a GPU called 'gh200'"):
        fit(log("NVIDIA GH200 480GB"))


def test_a_card_that_the_user_describes_is_fitted(fit):
    base = load_system("hgx-h100", {"link.one_direction_gb_s": 300})
    result = fit(log("NVIDIA H100 PCIe", gb_s=150), base)
    assert result.parameters
    assert "taken to describe its NVIDIA H100 PCIE" in " ".join(result.notes)


def test_a_log_is_found_behind_a_long_preamble_and_among_a_jobs_files(tmp_path):
    (tmp_path / "job.out").write_text("lab:1:1 [0] NCCL INFO driver latency\n" * 500 + log())
    (tmp_path / "config.json").write_text("{}")
    for path in (tmp_path, tmp_path / "job.out"):
        assert [row.bytes for row in read_measurements([path]).others] == [2**24, 2**26, 2**28]


def test_a_table_of_one_rank_is_refused(tmp_path):
    (tmp_path / "nccl.csv").write_text("gpu,op,ranks,bytes,latency_us\nh100,all_reduce,1,1024,5\n")
    with pytest.raises(InputError, match="line 2: ranks is 1"):
        read_measurements([tmp_path])
