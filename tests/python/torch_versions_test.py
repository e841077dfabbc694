"""What differs between the releases of PyTorch, on the one that is installed."""

import contextvars
import json

import pytest
import torch
import torch.distributed as dist
from pipeloom.executor import torch_versions
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=12)
    yield init_device_mesh("cpu", (2, 3, 1, 2), mesh_dim_names=("a", "b", "one", "c"))
    dist.destroy_process_group()


def test_a_layout_survives_json(mesh):
    assert torch_versions.layout_to_lists(mesh["a", "c"]._layout) == [[[2], [6]], [[2], [1]]]
    apart = mesh["a", "c"]._flatten("ac")
    assert torch_versions.layout_to_lists(apart._layout) == [[[2, 2], [6, 1]]]
    for each in mesh, mesh["b"], mesh["one"], mesh["b", "c"], mesh["a", "b"]._flatten("ab"), apart:
        text = json.dumps(torch_versions.layout_to_lists(each._layout))
        layout = torch_versions.layout_from_lists(json.loads(text))
        assert json.dumps(torch_versions.layout_to_lists(layout)) == text
        assert layout.top_level_sizes == each.shape
        assert layout == each._layout or each.mesh_dim_names in [("ab",), ("ac",)]


def test_the_engine_is_given_the_context_that_backward_gives_it():
    variable = contextvars.ContextVar("variable")
    variable.set("set")

    def stashed():
        context = torch._C._is_key_in_tls("context") and torch._C._get_obj_in_tls("context")
        return context[variable] if context else None

    theirs = []
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: theirs.append(stashed()))
    leaf.backward()
    with torch_versions.context_for_autograd():
        assert [stashed()] == theirs
    assert stashed() is None
