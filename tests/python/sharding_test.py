"""What trainers do to their weights, and FSDP2 would let pass with no effect."""

import copy

import pytest
import torch
from pipeloom import Batch, ExecutorError, Pipeline
from ranks import WIDTH, assert_close_gradients, data, linear, mse, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from whole_models import QUICK


class Trainer:
    """The first layer's weight is the last one's too, and so stays whole."""

    def __init__(self, rank, prepare=lambda model: None, shard=True):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
        model, (self.x, self.y) = nn.Sequential(*(linear() for _ in range(6))), data(16)
        model[5].weight = model[0].weight
        self.reference = copy.deepcopy(model)
        for each in model, self.reference:
            prepare(each)
        self.batch = Batch(self.x.chunk(2)[rank // 2], target=self.y.chunk(2)[rank // 2])
        options = QUICK | {"mesh": mesh, "shard": shard, "split": [(0, 3), (3, 6)]}
        self.pipeline = Pipeline(model, self.batch, loss_fn=mse, schedule="1f1b", **options)
        self.optimizer = torch.optim.SGD(self.pipeline.parameters(), lr=0.1)

    def check_step(self):
        self.pipeline.step(self.batch)
        mse(self.reference(self.x), self.y).backward()
        assert_close_gradients(self.pipeline, self.reference)


def freeze_a_row(weights):
    for weight in weights:
        keep = torch.arange(len(weight)).ne(0).view(-1, *[1] * (weight.dim() - 1))
        weight.register_hook(keep.mul)


@pytest.mark.parametrize("early", [True, False])
def test_a_weights_hook_sees_its_gradient(early):
    @on_ranks(4)
    def _(rank):
        trainer = Trainer(rank, lambda model: freeze_a_row(model.parameters() if early else ()))
        trainer.check_step()
        for each in () if early else (trainer.pipeline, trainer.reference):
            freeze_a_row(each.parameters())
        trainer.check_step()


def test_a_weight_keeps_its_attributes():
    def prepare(model):
        for name, weight in model.named_parameters():
            weight.label = name

    @on_ranks(4)
    def _(rank):
        for name, weight in Trainer(rank, prepare).pipeline.named_parameters():
            assert weight.label == name


def test_an_accumulation_can_be_dropped():
    @on_ranks(4)
    def _(rank):
        trainer = Trainer(rank)
        trainer.pipeline.step(trainer.batch, reduce_gradients=False)
        trainer.optimizer.zero_grad()
        trainer.check_step()


def test_whole_replicas_may_not_update_before_they_have_reduced():
    @on_ranks(4)
    def _(rank):
        trainer = Trainer(rank, shard=False)
        trainer.pipeline.step(trainer.batch, reduce_gradients=False)
        with pytest.raises(ExecutorError, match="had `reduce_gradients` off"):
            trainer.optimizer.step()


def test_nor_may_they_by_hand():
    @on_ranks(4)
    def _(rank):
        trainer = Trainer(rank, shard=False)
        for _ in range(6):
            trainer.pipeline.step(trainer.batch, reduce_gradients=False)
            for weight in trainer.pipeline.parameters():
                weight.data.clamp_(-9, 9)
        trainer.pipeline.step(trainer.batch, reduce_gradients=False)
        for weight in trainer.pipeline.parameters():
            weight.data -= 0.1 * weight.grad
        with pytest.raises(ExecutorError, match="had `reduce_gradients` off"):
            trainer.pipeline.step(trainer.batch)


@pytest.mark.parametrize("what", ["a new weight", "a weight", "a gradient"])
def test_an_assignment_to_data_is_refused(what):
    @on_ranks(4)
    def _(rank):
        trainer = Trainer(rank)
        if what != "a new weight":
            trainer.check_step()
            for weight in trainer.pipeline.parameters():
                weight.data *= 1
            trainer.check_step()
        with pytest.raises(ExecutorError, match="has no effect under FSDP2"):
            for weight in trainer.pipeline.parameters():
                tensor = weight.grad if what == "a gradient" else weight
                tensor.data = tensor.data.clamp(-0.1, 0.1)
            trainer.optimizer.step()
            trainer.pipeline.evaluate(trainer.batch)


EDITS = {
    "some rows": lambda weight: weight.data[-2:, :].mul_(2),
    "a column of them": lambda weight: weight.data[1:][:, 0].mul_(2),
    "a gradient's rows": lambda weight: weight.grad[:2].zero_(),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_write_to_some_rows_is_refused(name):
    @on_ranks(4)
    def _(rank):
        trainer = Trainer(rank)
        weight = trainer.pipeline.model[1 + 3 * (rank % 2)].weight
        for _ in range(5):
            trainer.check_step()
            # A column is on every rank, and reading rows does no harm.
            weight.data[:, 0].mul_(1)
            weight.data[:2].clone().zero_()
            trainer.optimizer.param_groups[0]["lr"] = 0
            trainer.optimizer.step()
        with pytest.raises(ExecutorError, match=r"sharding_test\.py:\d+\), a write to some rows"):
            EDITS[name](weight)
            trainer.pipeline.evaluate(trainer.batch)


@pytest.mark.parametrize("shard", [False, True])
def test_an_embedding_that_rescales_what_it_looks_up_is_refused(shard):
    @on_ranks(4)
    def _(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
        model = nn.Sequential(nn.Embedding(9, WIDTH, max_norm=1), linear())
        batch = Batch(torch.randint(9, (8,)), target=data(8)[1])
        with pytest.raises(ValueError, match="has max_norm"):
            Pipeline(model, batch, loss_fn=mse, mesh=mesh, shard=shard, **QUICK)
