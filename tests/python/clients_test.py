"""The manual's recipes: torchtitan and NeMo Automodel on CPUs, with their imports redirected.

Each package is copied from where it is installed, and the manual's command is run on the copy.
"""

import copy
import functools
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys

import pipeloom.pipelining as ours
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

from docs import manual

REDIRECT = manual.sample("redirect")
pytestmark = manual.slow


def redirected(package, release, folder):
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"needs {package} {release}")
    if not importlib.metadata.version(package).startswith(f"{release}."):
        pytest.skip(f"the recipe is for {package} {release}")
    shutil.copytree(spec.submodule_search_locations[0], folder / package)
    variables = os.environ | {"PACKAGE": str(folder / package)}
    subprocess.run(["bash", "-eo", "pipefail", "-c", REDIRECT], env=variables, check=True)
    sys.path.insert(0, str(folder))


def assert_named_gradients(parts, reference, **tolerance):
    named = [each for part in parts for each in part.named_parameters()]
    assert named
    for name, weight in named:
        wanted = reference.get_parameter(name).grad
        assert wanted.any(), name
        assert_close({name: whole(weight.grad)}, {name: wanted}, **tolerance)


@pytest.fixture(scope="module")
def torchtitan(tmp_path_factory):
    redirected("torchtitan", "0.4", tmp_path_factory.mktemp("torchtitan"))
    # With no accelerator it takes CUDA all the same.
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", torch.cpu

    from torchtitan.models.common import attention
    from torchtitan.models.llama3 import build_model_config  # noqa: F401

    @functools.wraps(attention.VarlenInnerAttention.forward)
    def causal(self, q, k, v, *_, scale=None, **__):
        """Its own kinds of attention have no backward on the CPU."""
        heads_first = (each.transpose(0, 1) for each in (q, k, v))
        attend = nn.functional.scaled_dot_product_attention
        return attend(*heads_first, is_causal=True, scale=scale, enable_gqa=True).transpose(0, 1)

    attention.VarlenInnerAttention.forward = causal

    # It passes FSDP2 an argument of PyTorch 2.15, which for Llama is None.
    from torchtitan.distributed import fsdp

    def policy(param_dtype_override_fn, **arguments):
        assert param_dtype_override_fn is None
        return MixedPrecisionPolicy(**arguments)

    fsdp.MixedPrecisionPolicy = policy


class Llama:
    """Sets torchtitan's smallest Llama up, and steps it, as its training engine does."""

    TOKENS = 16

    def __init__(self, name, chunked, shards=1):
        from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
        from torchtitan.config import TrainingConfig
        from torchtitan.config.parallelism import ParallelismConfig
        from torchtitan.distributed import ParallelismContext
        from torchtitan.models.llama3 import build_model_config

        torch.set_default_dtype(torch.float32)
        self.parallelism = ParallelismConfig(
            pipeline_parallel_degree=2,
            data_parallel_shard_degree=shards,
            pipeline_parallel_schedule=name,
            num_pp_microbatches=4,
        )
        degrees = {"dp_replicate": 1, "dp_shard": shards, "cp": 1, "tp": 1, "pp": 2, "ep": 1}
        self.context = ParallelismContext(
            **degrees, world_size=2 * shards, enable_sequence_parallel=False
        )
        self.context.build_mesh()
        config = build_model_config("debugmodel", parallelism=self.parallelism, seq_len=self.TOKENS)
        torch.manual_seed(0)
        with self.context.activate_spmd():
            self.reference = config.build()
            with torch.no_grad():
                self.reference.init_weights()
        loss = ChunkedLossWrapper.Config(num_chunks=2) if chunked else CrossEntropyLoss.Config()
        loss = loss.build()
        self.schedule, self.parts, self.has_first, self.has_last = copy.deepcopy(
            self.reference
        ).pipeline(
            parallelism_context=self.context,
            training=TrainingConfig(
                mixed_precision_param="float32",
                max_context_length=self.TOKENS,
                num_tokens_per_microbatch_per_dp_rank=self.TOKENS,
            ),
            parallelism=self.parallelism,
            local_compile_regions=[],
            activation_remat=None,
            dump_folder="",
            device=torch.device("cpu"),
            model_config=config,
            loss_fn=loss,
        )
        assert isinstance(self.schedule, ours.schedules._PipelineSchedule)
        # Gloo has no reduction that multiplies first.
        for module in nn.ModuleList(self.parts).modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)
        if chunked and self.has_last:
            loss.set_lm_head(self.parts[-1].lm_head)
            self.parts[-1]._skip_lm_head = True

    def inputs(self, model, tokens):
        batch = {"input": tokens, "labels": tokens.roll(1), "positions": torch.arange(self.TOKENS)}
        return model.preprocess_inputs(
            batch,
            parallelism_context=self.context,
            parallelism=self.parallelism,
            max_context_length=self.TOKENS,
        )

    def step(self, microbatches, count, finalize):
        from torchtitan.distributed.pipeline_parallel import (
            prepare_pipeline_schedule_for_cuda_graph as prepare,
        )

        losses = [] if self.has_last else None
        with self.context.activate_spmd():
            rows = [self.inputs(self.parts[0], tokens) for tokens in microbatches]
            inputs, labels, keywords, _ = map(list, zip(*rows, strict=True))
            for_loss = {"global_loss_token_counts": torch.tensor(float(count))}
            prepare(self.schedule, args=(), kwargs={}, target=None, loss_kwargs=for_loss)
            self.schedule.step(
                arg_mbs=[(each,) for each in inputs] if self.has_first else None,
                kwarg_mbs=keywords,
                target_mbs=labels if self.has_last else None,
                losses=losses,
                loss_kwarg_mbs=[for_loss | {"loss_metrics": {}} for _ in rows],
                return_outputs=False,
                finalize_gradients=finalize,
            )
        return losses

    def unpipelined(self, tokens, count):
        with self.context.activate_spmd():
            inputs, labels, keywords, _ = self.inputs(self.reference, tokens)
            logits = self.reference(inputs, **keywords)
            loss = nn.functional.cross_entropy(logits, labels, reduction="sum") / count
            loss.backward()
        return loss.detach()


@pytest.mark.parametrize(
    ("name", "chunked", "shards"),
    [
        ("1F1B", False, 1),
        ("Interleaved1F1B", True, 2),
        ("ZBVZeroBubble", True, 1),
        ("DualPipeV", False, 2),
    ],
)
def test_torchtitans_llama(torchtitan, name, chunked, shards):
    @on_ranks(2 * shards)
    def _(rank):
        llama = Llama(name, chunked, shards)
        optimizers = [
            torch.optim.SGD(nn.ModuleList(each).parameters(), lr=0.1)
            for each in (llama.parts, [llama.reference])
        ]
        for _ in range(2):
            # Two steps accumulate into each update.
            tokens = torch.randint(2048, (2, shards, 4, llama.TOKENS))
            for index, batch in enumerate(tokens):
                wanted = [[llama.unpipelined(each, tokens.numel()) for each in r] for r in batch]
                losses = llama.step(batch[rank % shards], tokens.numel(), finalize=index == 1)
                assert_close(losses, wanted[rank % shards] if llama.has_last else None)
            assert_named_gradients(llama.parts, llama.reference, rtol=1e-4, atol=1e-6)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


@pytest.mark.parametrize("rank", [0, 3])
def test_torchtitans_dry_run(torchtitan, rank):
    @on_ranks(1)
    def _(_):
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
        llama = Llama("Interleaved1F1B", chunked=True, shards=2)
        losses = llama.step(torch.randint(2048, (4, llama.TOKENS)), 64, finalize=True)
        assert len(losses or ()) == 4 * (rank == 3)
        assert all(w.grad.shape == w.shape for part in llama.parts for w in part.parameters())


class Residual(nn.Module):
    """Layers that each read a stack of earlier states, which every second one adds to."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleDict({str(index): layer for index, layer in layers})

    def forward(self, hidden, stack=None):
        stack = hidden.new_zeros(len(hidden), 0, hidden.shape[1]) if stack is None else stack
        for index, layer in self.layers.items():
            hidden = layer(hidden + stack.sin().sum(1)).tanh()
            if int(index) % 2 == 0:
                stack = torch.cat([stack, hidden[:, None]], dim=1)
        return hidden if "7" in self.layers else (hidden, stack)


@pytest.mark.parametrize("name", ["Interleaved1F1B", "InterleavedZeroBubble"])
def test_torchtitans_stage_for_kimi(torchtitan, name):
    from torchtitan.models.kimi_k3 import pipeline_parallel as kimi

    @on_ranks(2)
    def _(rank):
        layers = list(enumerate(nn.Linear(6, 6) for _ in range(8)))
        reference, (x, y) = Residual(copy.deepcopy(layers)), torch.randn(2, 8, 6)
        nn.functional.mse_loss(reference(x), y).backward()
        parts = {index: Residual(layers[2 * index : 2 * index + 2]) for index in (rank, rank + 2)}
        stages = [ours.PipelineStage(part, index, 4, "cpu") for index, part in parts.items()]
        schedule = ours.schedules.get_schedule_class(name)(stages, 4, nn.MSELoss())
        layout = kimi.infer_block_layout_tables(
            stage_to_rank=schedule.stage_index_to_group_rank,
            n_layers=8,
            layers_per_block=2,
            layer_to_stage={layer: layer // 2 for layer in range(8)},
        )
        store = kimi.PPRankLocalCache()
        for stage in kimi._swap_in_attn_res_stages(schedule):
            stage.set_routing(layout, store)
        assert_close(schedule.eval(x), reference(x) if rank == 1 else None)
        schedule.step(x, target=y)
        assert_named_gradients(parts.values(), reference)


@pytest.fixture(scope="module")
def automodel(tmp_path_factory):
    redirected("nemo_automodel", "0.7", tmp_path_factory.mktemp("automodel"))
    transformers = pytest.importorskip("transformers")
    from nemo_automodel.components.distributed.pipelining import AutoPipeline
    from nemo_automodel.components.moe import fsdp_mixin  # noqa: F401

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=32, use_cache=False)
    return AutoPipeline, functools.partial(transformers.LlamaForCausalLM, config)


@pytest.mark.parametrize(
    ("name", "shards", "options"),
    [
        ("1f1b", 1, {"pp_recv_buffer_pool": True}),
        ("interleaved1f1b", 2, {}),
        ("interleaved1f1b", 2, {"patch_stage_backward_maybe_with_nosync": True}),
        ("zbvzerobubble", 2, {"defer_fsdp_grad_sync": False}),
    ],
)
def test_automodels_pipeline(automodel, name, shards, options):
    pipeline_class, make_model = automodel

    def loss(logits, labels):
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

    def shard(part, world_mesh, **_):
        for layer in part.model.layers.values():
            fully_shard(layer, mesh=world_mesh["dp"])
        fully_shard(part, mesh=world_mesh["dp"])

    @on_ranks(2 * shards)
    def _(rank):
        torch.set_default_dtype(torch.float32)
        reference = make_model()
        pipeline = pipeline_class(
            init_device_mesh("cpu", (2, shards), mesh_dim_names=("pp", "dp")),
            pp_schedule=name,
            pp_batch_size=4,
            layers_per_stage=2 if name == "1f1b" else 1,
            **options,
        ).build(
            copy.deepcopy(reference),
            loss_fn=lambda *_: pytest.fail("this loss has been replaced"),
            parallelize_fn=shard if shards > 1 else None,
        )
        info = pipeline.info
        assert isinstance(info.schedule, ours.schedules._PipelineSchedule)
        optimizers = [
            torch.optim.SGD(nn.ModuleList(each).parameters(), lr=0.01)
            for each in (pipeline.parts, [reference])
        ]
        for factor, lengths in (1, (8, 5)), (2, (6, 8)):
            # Its recipes set the loss in this way.
            info.schedule._loss_fn = lambda logits, labels, by=factor: by * loss(logits, labels)
            for length in lengths:
                tokens, labels = torch.randint(32, (2, shards, 4, length))
                wanted = [
                    factor * loss(reference(a).logits, b)
                    for a, b in zip(tokens, labels, strict=True)
                ]
                torch.stack(wanted).mean().backward()
                pipeline.update_seq_len(length)
                losses = [] if info.has_last_stage else None
                target = labels[rank % shards] if info.has_last_stage else None
                pipeline.step(tokens[rank % shards], target=target, losses=losses)
                if info.has_last_stage:
                    assert_close(sum(losses), wanted[rank % shards])
            assert_named_gradients(pipeline.parts, reference, rtol=1e-4, atol=1e-5)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
