"""The interleaved order and layouts, against megatron-core where that is installed."""

import itertools
from types import SimpleNamespace

import pipeloom
import pytest


@pytest.fixture(scope="module")
def schedules():
    return pytest.importorskip("megatron.core.pipeline_parallel.schedules")


def megatrons_row(schedules, rank, p, m, v, g):
    group = SimpleNamespace(size=lambda: p, rank=lambda: rank)
    peers = SimpleNamespace(pp_group=group, virtual_pipeline_model_parallel_size=v)
    total, _, warmup, _ = schedules.get_pp_rank_microbatches(m, v, g, p2p_communicator=peers)
    table = schedules.get_schedule_table(m, v, g)
    forwards = [f"{chunk * p + rank}F{microbatch}" for microbatch, chunk in table]
    backwards = [f"{(v - 1 - chunk) * p + rank}B{microbatch}" for microbatch, chunk in table]
    steady = itertools.chain(*zip(forwards[warmup:], backwards, strict=False))
    return [*forwards[:warmup], *steady, *backwards[total - warmup :]]


@pytest.mark.parametrize("p", range(2, 9))
def test_every_group_that_megatron_accepts_has_its_order(schedules, p):
    sizes = itertools.product(range(p, 4 * p + 2), range(2, 5), range(p, 4 * p + 2))
    accepted = [(m, v, g) for m, v, g in sizes if g <= m and not 0 < m % g < p]
    print(len(accepted), "sizes")
    for m, v, g in accepted:
        rows = pipeloom.generate("interleaved", p, m, v, group=g).rows
        for rank, row in enumerate(rows):
            assert list(map(str, row)) == megatrons_row(schedules, rank, p, m, v, g), (m, v, g)


@pytest.mark.parametrize("text", ["Ettt|(tt|)*29,m|L", "Et*3|(t*2|)*29m|L", "E|t*61,||*2mL"])
def test_a_layout_has_megatrons_stages(schedules, text):
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

    stages = PipelineParallelLayerLayout.parse_str_to_list(text)
    layers = {"kinds": "E" + "t" * 61 + "mL"}
    costs = pipeloom.stage_costs(f"1f1b:p={len(stages)},m=1", layers=layers, layout=text)
    assert costs.forward == [len(stage) for stage in stages]
