"""Case tables that other tools and spreadsheets wrote: other names, degrees of parallelism and totals."""

import pytest

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs.cases import read_cases
from ctaflow.sim.inputs.cells import case_from_cells
from ctaflow.sim.inputs.tables import csv_text

DECODER = {"model": "qwen3-30b-a3b", "scope": "model", "system": "hgx-h200"}


def cases_of(table):
    return [row.case for row in table.rows]


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("isl,num_gpus\n1024,8", {"tokens": 1024, "devices": 8}),
        ("Input Length (tokens);# GPUs\n1k;4", {"tokens": 1024, "devices": 4}),
        ("promptLen,world_size,osl\n512,1,128", {"tokens": 512, "devices": 1}),
        ("seq_len,batch_size,prefix_len,conc\n512,1,0,1", {"tokens": 512}),
        ("tokens,isl\n,512", {"tokens": 512}),
        ("tokens,isl\n64,512", {"tokens": 64}),
        ("hw,precision\nh200_sxm,float16", {"system": "hgx-h200", "dtype": "bf16"}),
        ("GPU,quantization\nNVIDIA H100 80GB HBM3,fp8", {"system": "hgx-h100", "dtype": "fp8"}),
        ("hardware,precision\nGB200,nvfp4", {"system": "gb200-nvl72", "dtype": "fp4"}),
        ("model_id,quantization\nqwen3-8b,None", {"model": "qwen3-8b"}),
        ("isl,tokens_per_s,ttft_ms,gpu_util,kv_cache_dtype\n8,1,2,3,fp8", {"tokens": 8}),
        ("isl,tokens/s\n8,4096", {"tokens": 8}),
        ("isl,x_batch,max_num_batched_tokens,max_model_len\n8,4,8192,4096", {"tokens": 8}),
    ],
)
def test_other_names_give_the_same_case_as_ours(write, text, cells):
    assert cases_of(read_cases(write(text))) == [case_from_cells(cells)]


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("tp_size\n8", {"devices": 8, "strategy": "tp"}),
        ("tp,pp,dp,dp_attn\n1,1,1,false", {"devices": 1, "strategy": "single"}),
        ("TP,PP\n4,2", {"devices": 8, "strategy": "microbatch", "groups": 2, "split": "contiguous"}),
        ("gpus,pp\n8,2", {"devices": 8, "strategy": "microbatch", "groups": 2, "split": "contiguous"}),
        ("tensor_parallel_size,cp_size\n2,4", {"devices": 8, "strategy": "context", "groups": 4}),
        ("tp,moe_tp,moe_ep\n4,4,1", {"devices": 4, "strategy": "tp", "expert_split": "width"}),
        ("tp,moe_tp,moe_ep\n4,1,4", {"devices": 4, "strategy": "tp", "expert_split": "expert"}),
        ("tp,strategy\n4,pipeline", {"devices": 4, "strategy": "pipeline"}),
        ("tp,devices,strategy\n4,8,hybrid", {"devices": 8, "strategy": "hybrid", "groups": 2}),
    ],
)
def test_degrees_of_parallelism_give_a_layout(write, text, cells):
    table = read_cases(write(text), DECODER | {"devices": 2})
    assert cases_of(table) == [case_from_cells(DECODER | cells)]
    assert "The degrees of parallelism are read as" in table.notes[-1]
    printed = csv_text(table.columns, (row.cells for row in table.rows))
    assert cases_of(read_cases(write(printed))) == cases_of(table)


def test_a_table_keeps_its_own_names_and_beats_the_options(write):
    table = read_cases(write("ISL,tp_size\n1024,8\n,4\n"), {"tokens": 64, "strategy": "pipeline"})
    assert [(case.workload.tokens, case.devices) for case in cases_of(table)] == [(1024, 8), (64, 4)]
    assert {case.settings.strategy for case in cases_of(table)} == {"pipeline"}
    assert table.columns[:2] == ("ISL", "tp_size")
    assert table.notes[0] == "These columns are read under other names: ISL as tokens."


def test_a_gpus_name_gives_way_to_a_chosen_system(write):
    path = write("tokens,gpu\n8,H100 PCIe")
    with pytest.raises(InputError, match="no preset has the GPU 'H100 PCIe'"):
        read_cases(path)
    table = read_cases(path, {"system": "hgx-h100"})
    assert (table.rows[0].case.system.name, *table.notes) == (
        "hgx-h100",
        "These columns are kept but not read: gpu.",
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("isl,input_len\n8,16", "isl and input_len both give tokens"),
        ("isl\n1k/8k", "isl is read as tokens.*whole number"),
        ("isl,precision\n8,int4", "precision is read as dtype.*int4"),
        ("tp,dp\n4,2", "DP degree of 2"),
        ("tp,gpus\n4,8", "multiply to 4, but there are 8 devices"),
        ("tp,ep\n8,2", "both by width and by expert"),
        ("isl,ep\n8,8", "Give the TP degree"),
        ("pp,cp\n2,2", "both PP 2 and CP 2"),
        ("tp,pp,scope\n4,2,mlp", "need a whole decoder"),
        ("tp,dp_attn\n8,true", "'dp_attn' isn't read, but seems to give the row's strategy"),
        ("isl,parallel\n8,tp4pp2", "'parallel' .* strategy"),
        ("tp,Context Size\n8,32k", "'Context Size' .* tokens"),
        ("tp,ISL/OSL\n8,1024/2048", "'ISL/OSL' .* tokens"),
        ("isl,gpu\n8,4", "'gpu' .* devices"),
        ("isl,nnodes\n8,2", "'nnodes' .* devices"),
        ("isl,conc\n8,64", "'conc' .* requests"),
        ("isl,cache hit rate\n8,90%", "'cache hit rate' .* cached"),
        ("isl,max_num_batched_tokens\n32k,8192", "'max_num_batched_tokens' .* chunk_rows"),
        ("isl,num_layers\n8,4", "'num_layers' .* blocks"),
        ("isl,type\n8,FP8", "'type' .* dtype"),
        ("isl,dims\n8,8-8", "dims gives an MLP's widths, but under the scope model"),
        ("isl,activation\n8,gelu", "the activation is the model's own"),
        ("set,gpu.sms\ngpu.sms=100,120", "gpu.sms is given twice"),
    ],
)
def test_no_default_or_option_stands_in_for_what_a_row_seems_to_give(write, text, cause):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read_cases(write(text), DECODER | {"devices": 8, "tokens": 4096})


def test_the_default_length_never_stands_in_for_a_column_of_round_lengths(write):
    path = write("devices,Länge,seed\n8,2k,1234")
    with pytest.raises(InputError, match=r"'Länge' .* tokens"):
        read_cases(path)
    assert read_cases(path, {"tokens": 64}).rows[0].case.workload.tokens == 64
    assert len(read_cases(write("devices,seed\n8,1234")).rows) == 1


ROWS = "name,tokens,devices,latency_us\na,1024,2,10\nb,2048,4,20\n"


@pytest.mark.parametrize(
    "footer",
    [
        "Total,,,30",
        "TOTAL:,3072,6,30",
        "Grand Total,3072,6,30",
        ",Sum,,30",
        "Average,1536,3,15\nMax,2048,4,20",
        "Median,,,15",
        ",,,30",
        "\nSource: our own runs",
        "Total,,,30\nExported on 3 March,,,",
    ],
)
def test_a_total_or_a_footer_is_no_case(write, footer):
    table = read_cases(write(ROWS + footer))
    assert [row.cells["name"] for row in table.rows] == ["a", "b"]
    assert any(note.startswith("Totals and footers are no cases") for note in table.notes)


@pytest.mark.parametrize("footer", ["Total,3072", "Total,", "2 rows", "Source: our own runs"])
def test_a_footer_in_a_column_of_ours_is_no_case(write, footer):
    assert len(read_cases(write(f"model,isl\nqwen3-8b,1024\nqwen3-8b,2048\n{footer}")).rows) == 2


def test_a_subtotal_between_the_cases_is_no_case(write):
    table = read_cases(write(ROWS + "Subtotal,3072,6,30\nTotal,3072,6,30\nb Total,,,20\nc,8,1,5"))
    assert [row.cells["name"] for row in table.rows] == ["a", "b", "c"]


@pytest.mark.parametrize("labels", ["mean mean mean", "min mean max", "small typical max", "mean a mean"])
def test_such_a_word_may_label_a_real_case(write, labels):
    rows = "".join(f"{label},{8 << index}\n" for index, label in enumerate(labels.split()))
    assert [case.workload.tokens for case in cases_of(read_cases(write(f"name,tokens\n{rows}")))] == [
        8,
        16,
        32,
    ]
