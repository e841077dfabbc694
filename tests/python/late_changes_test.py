"""What a model starts to do, or has done to it, after its Pipeline is built."""

import copy
import io
import types

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError, Pipeline
from ranks import assert_close_gradients, data, linear, mse, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.testing import assert_close
from whole_models import FAMILIES, QUICK

registry = types.ModuleType("registry")
registry.terms = []
TERMS = []


class Block(nn.Linear):
    way = None

    def forward(self, x, passed):
        hidden = super().forward(x).tanh()
        if self.way is not None:
            self.keep(hidden.square().mean(), passed)
        return hidden

    def keep(self, term, passed):
        if self.way == "an attribute":
            self.terms = [term]
        elif self.way == "an argument":
            passed.append(term)
        elif self.way == "a global":
            TERMS.append(term)
        elif self.way == "another module":
            registry.terms.append(term)
        elif self.way == "a log":
            TERMS.append(term.detach())


class Net(nn.Module):
    def __init__(self, loss=mse):
        super().__init__()
        self.loss = loss
        self.first = linear()
        self.blocks = nn.ModuleList(linear(Block) for _ in range(4))
        self.head = linear()

    def forward(self, x, y):
        x, passed = self.first(x), []
        for block in self.blocks:
            x = block(x, passed)
        return self.loss(self.head(x), y)


def batch(rows=12):
    return dict(zip("xy", data(rows), strict=True))


def build(model, example=None, **options):
    return Pipeline(model, example or batch(), schedule="1f1b", **QUICK, **options)


@pytest.mark.parametrize(
    "way", ["an attribute", "an argument", "a global", "another module", "a hook"]
)
def test_a_collector_that_starts_to_fill_is_refused(way):
    @on_ranks(2)
    def _(rank):
        pipeline, tapped = build(model := Net(), split=[(0, 3), (3, 6)]), []
        pipeline.step(batch())
        model.blocks[0].way = way
        if way == "a hook":
            model.blocks[0].register_forward_hook(lambda _, __, output: tapped.append(output))
        with pytest.raises(Exception, match=r"blocks\.0 has left a tensor in"):
            pipeline.step(batch())


def test_a_log_that_starts_to_fill_is_not():
    @on_ranks(2)
    def _(rank):
        reference = copy.deepcopy(model := Net())
        pipeline, seen = build(model), []
        model.blocks[0].way = "a log"
        model.first.register_forward_hook(lambda _, __, output: seen.append(output.detach()))
        reference(**(given := batch())).backward()
        pipeline.step(given)
        assert_close_gradients(pipeline, reference)
        assert len(seen) == (QUICK["microbatches"] if rank == 0 else 0)


CHANGES = {
    "tied": lambda model: setattr(model.head, "weight", model.first.weight),
    "replaced": lambda model: setattr(model, "head", linear()),
    "added": lambda model: model.blocks[1].add_module("adapter", linear()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_other_weights_are_refused(name):
    @on_ranks(2)
    def _(rank):
        pipeline = build(model := Net())
        CHANGES[name](model)
        with pytest.raises(Exception, match=r"\.weight was added, replaced, tied or removed"):
            pipeline.step(batch())


def test_a_switch_in_the_config_is_refused():
    make_model, batch_of = FAMILIES["gpt2"]

    @on_ranks(2)
    def _(rank):
        pipeline = build(model := make_model(), batch_of(9))
        model.config.output_hidden_states = True
        with pytest.raises(Exception, match="config sets output_hidden_states"):
            pipeline.step(batch_of(9))


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_a_models_own_factors_are_proved_constant_or_refused(rows):
    def batchmean(output, target):
        return functional.kl_div(output, target.softmax(1), reduction="batchmean")

    @on_ranks(2)
    def _(rank):
        given = batch(rows * QUICK["microbatches"])
        for loss in (
            lambda o, t: (mse(o, t) + o.abs().mean()) / 2,
            lambda o, t: (o - t).square().sum() / 2,
        ):
            reference = copy.deepcopy(model := Net(loss))
            (wanted := reference(**given)).backward()
            pipeline = build(model, given)
            assert_close(pipeline.evaluate(given).loss, wanted)
            assert_close(pipeline.step(given).loss, wanted)
            assert_close_gradients(pipeline, reference)
        # With one row, the rows' 1 and 2 are among the constants.
        model = Net(lambda o, t: (o - t).square().sum() / 2 * 1.0 / len(o) + batchmean(o, t))
        with pytest.raises(Exception, match="may come from the batch's size"):
            build(model, given).step(given)


def test_a_count_of_all_labels_makes_the_models_loss_a_sum():
    class Counted(Net):
        def forward(self, x, y, count):
            return super().forward(x, y) / count

    @on_ranks(2)
    def _(rank):
        reference = copy.deepcopy(model := Counted(lambda out, y: (out - y).square().sum()))
        # The second is the number of a microbatch's rows.
        for count in 7, 12 // QUICK["microbatches"]:
            given = batch() | {"count": torch.tensor(count)}
            pipeline = build(copy.deepcopy(model), given)
            reference.zero_grad()
            (wanted := reference(**given)).backward()
            assert_close(pipeline.evaluate(given).loss, wanted)
            assert_close(pipeline.step(given).loss, wanted)
            assert_close_gradients(pipeline, reference)


def test_a_weight_that_the_forward_edits_is_edited_on_every_stage():
    class Halving(Net):
        def __init__(self):
            super().__init__()
            self.is_halved = False

        def forward(self, x, y):
            with torch.no_grad():
                self.head.bias.clamp_(-0.1, 0.1)
                if self.is_halved == self.training:
                    self.head.weight.mul_(2 if self.training else 0.5)
                    self.is_halved = not self.training
            return super().forward(x, y)

    @on_ranks(2)
    def _(rank):
        reference = copy.deepcopy(model := Halving())
        pipeline = build(model, given := batch())
        assert_close(model.state_dict(), reference.state_dict())
        assert_close(pipeline.evaluate(given).loss, reference.eval()(**given))
        reference.train()(**given).backward()
        pipeline.step(given)
        assert_close_gradients(pipeline, reference)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_a_temperature_that_is_clamped_first_and_used_last(schedule):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*(linear() for _ in range(4)))
            self.temperature = nn.Parameter(torch.tensor(0.6))

        def forward(self, x, y):
            with torch.no_grad():
                self.temperature.clamp_(0.001, 0.5)
            return mse(self.blocks(x) / self.temperature, y)

    @on_ranks(2)
    def _(rank):
        reference = copy.deepcopy(model := Tempered())
        pipeline = Pipeline(model, given := batch(), schedule=schedule, **QUICK)
        for _ in range(2):
            reference(**given).backward()
            pipeline.step(given)
            assert_close_gradients(pipeline, reference)
            for each in model, reference:
                each.temperature.data += 1


def test_a_loss_that_spares_a_lone_row_its_statistic_is_refused():
    def loss(output, target):
        return mse(output, target - target.mean(0) if len(target) > 1 else target)

    @on_ranks(2)
    def _(rank):
        with pytest.raises(Exception, match="together than apart, in the loss"):
            build(Net(loss), batch(QUICK["microbatches"]))


@pytest.mark.parametrize("view", [torch.detach, torch.t])
def test_two_weights_in_one_memory_are_refused(view):
    @on_ranks(2)
    def _(rank):
        model = Net()
        model.head.weight = nn.Parameter(view(model.first.weight))
        with pytest.raises(Exception, match=r"first\.weight and head\.weight are two tensors"):
            build(model)


def test_left_padding_is_refused_where_a_lone_row_is_not_masked():
    class Scan(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x * mask[..., None] if len(x) > 1 else x).cumsum(1)

    class Scans(nn.ModuleList):
        def forward(self, x, y, attention_mask):
            for block in self:
                x = block(x, attention_mask)
            return ((x - y).square() * attention_mask[..., None]).sum()

    def padded(rows, place):
        x, y = data(rows * QUICK["microbatches"], 4)
        (mask := torch.ones(len(x), 4, dtype=torch.long))[:, place] = 0
        return {"x": x, "y": y, "attention_mask": mask}

    @on_ranks(2)
    def _(rank):
        reference = copy.deepcopy(model := Scans(linear(Scan) for _ in range(3)))
        pipeline = build(model, padded(1, -1), reduction="total")
        for given in padded(1, -1), padded(2, 0):
            reference(**given).backward()
            pipeline.step(given)
        assert_close_gradients(pipeline, reference)
        with pytest.raises(ValueError, match="pad on the right"):
            pipeline.step(padded(1, 0))


def test_ranks_that_come_to_pass_different_batches_are_refused():
    @on_ranks(2)
    def _(rank):
        x, y = data(8)
        model = nn.Sequential(linear(), linear())
        pipeline = Pipeline(model, Batch(x, target=y), loss_fn=mse, **QUICK)
        pipeline.step(Batch(x, target=y))
        with pytest.raises(ExecutorError, match="different batches"):
            pipeline.step(Batch(x.roll(rank, 0), target=y.roll(rank, 0)))


def test_what_would_silently_miss_other_ranks_weights_is_refused():
    @on_ranks(2)
    def _(rank):
        x, y = data(8)
        average = copy.deepcopy(model := nn.Sequential(linear(), linear()))
        pipeline = Pipeline(model, Batch(x, target=y), loss_fn=mse, schedule="1f1b", **QUICK)
        kept, early = model[1 - rank].weight, torch.optim.AdamW(model.parameters())
        pipeline.step(Batch(x, target=y))
        ours, theirs = average[1 - rank].weight.data, model[1 - rank].weight
        whole = list(average.state_dict().values()), list(model.state_dict().values())
        for update in (
            lambda: ours.add_(0.1 * theirs.detach().data),
            lambda: ours.copy_(theirs),
            lambda: ours.copy_(kept),
            lambda: ours - theirs,
            lambda: torch.zeros(()).__iadd__(theirs.norm()),
            lambda: torch.neg(theirs.data, out=ours),
            lambda: torch._foreach_lerp_(*whole, 0.1),
            lambda: theirs.cpu(),
        ):
            with pytest.raises(RuntimeError, match="only its own stages' weights"):
                update()
        with pytest.raises(RuntimeError, match="the pipeline's `save`"):
            torch.save(model.state_dict(), io.BytesIO())

        # These are right on each rank's own part.
        own = copy.deepcopy(model)
        early.step()
        torch.optim.AdamW(model.parameters()).step()
        with torch.no_grad():
            torch._foreach_lerp_(list(own.parameters()), list(model.parameters()), 1)
        assert_close(own[rank].weight, model[rank].weight)
        model.load_state_dict(average.state_dict())
        model.zero_grad()
        pipeline.step(Batch(x, target=y))
        mse(average(x), y).backward()
        assert_close_gradients(pipeline, average)


def test_an_optimiser_from_before_the_pipeline_is_refused_weights_that_it_replaces():
    @on_ranks(2)
    def _(rank):
        x, y = data(8)
        optimizer = torch.optim.SGD((model := nn.Sequential(linear(), linear())).parameters(), 1)
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "dp"))
        Pipeline(model, Batch(x, target=y), loss_fn=mse, mesh=mesh, shard=True, **QUICK)
        with pytest.raises(RuntimeError, match="make the optimiser afterwards"):
            optimizer.step()


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
@pytest.mark.parametrize("way", ["a hook", "an attribute", "a hook's own tensor"])
def test_what_a_loss_function_takes_from_a_block_is_carried_to_it_or_refused(way, schedule):
    def make():
        model, kept = nn.Sequential(*(linear(Block) for _ in range(4))), {}
        for block in model:
            block.register_forward_pre_hook(lambda _, args: (*args, None))
        model[0].requires_grad_(False).register_forward_hook(
            {
                "a hook": lambda _, args, output: kept.update(feature=output),
                "an attribute": lambda block, args, output: setattr(block, "feature", 2 * output),
                "a hook's own tensor": lambda _, args, output: kept.update(feature=2 * output),
            }[way]
        )
        return model, lambda output, _: mse(output, (vars(model[0]) | kept)["feature"])

    @on_ranks(2)
    def _(rank):
        (model, loss_fn), (reference, reference_loss) = make(), make()
        reference.load_state_dict(model.state_dict())
        x, y = data(8)
        options = QUICK | {"loss_fn": loss_fn, "schedule": schedule, "reduction": "mean"}
        if way != "a hook":
            with pytest.raises(ExecutorError, match="or the loss, through an attribute"):
                Pipeline(model, Batch(x, target=y), **options)
            return
        pipeline = Pipeline(model, Batch(x, target=y), **options)
        pipeline.step(Batch(y, target=y))
        reference_loss(reference(y), y).backward()
        assert_close_gradients(pipeline, reference)


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_penalty_on_all_weights_must_run_for_the_example(from_the_start):
    def loss_of(model):
        def loss(output, target):
            total = mse(output, target)
            for weight in model.parameters() if from_the_start or strength else ():
                total += sum(strength) * weight.square().sum()
            return total

        return loss

    strength = []

    @on_ranks(2)
    def _(rank):
        x, y = data(8)
        reference = copy.deepcopy(model := nn.Sequential(linear(), linear()))
        pipeline = Pipeline(
            model, Batch(x, target=y), loss_fn=loss_of(model), schedule="1f1b", **QUICK
        )
        pipeline.step(Batch(x, target=y))
        model.zero_grad()
        strength.append(0.1)
        if not from_the_start:
            with pytest.raises(RuntimeError, match="with a factor of 0" if rank else None):
                pipeline.step(Batch(x, target=y))
            return
        pipeline.step(Batch(x, target=y))
        loss_of(reference)(reference(x), y).backward()
        assert_close_gradients(pipeline, reference)


class Anchored(nn.Module):
    """As in EWC, its penalty is on the weights that have been given an anchor."""

    def __init__(self):
        super().__init__()
        self.blocks, self.anchors = nn.Sequential(*(linear() for _ in range(4))), {}

    def loss(self, output, target):
        named = ((self.anchors.get(name), each) for name, each in self.named_parameters())
        terms = [(each - anchor).square().sum() for anchor, each in named if anchor is not None]
        return sum(terms, mse(output, target))

    def forward(self, x, y=None):
        return self.blocks(x) if y is None else self.loss(self.blocks(x), y)


@pytest.mark.parametrize("is_own", [False, True])
def test_a_late_penalty_on_this_ranks_weights_is_refused(is_own):
    @on_ranks(2)
    def _(rank):
        model, (x, y) = Anchored(), data(8)
        batch = Batch(x, y) if is_own else Batch(x, target=y)
        pipeline = Pipeline(
            model, batch, loss_fn=None if is_own else model.loss, schedule="1f1b", **QUICK
        )
        for _ in range(2):
            pipeline.step(batch)
        model.anchors = {name: each.detach() + 1 for name, each in pipeline.named_parameters()}
        with pytest.raises(ExecutorError, match="would leave out the other ranks'"):
            pipeline.step(batch)


@pytest.mark.parametrize("whole_model", [False, True])
def test_ranks_whose_batches_drift_apart_are_refused_at_once(whole_model):
    @on_ranks(2)
    def _(rank):
        x, y = data(8)
        if whole_model:
            trainer = build(Net(), {"x": x, "y": y})
        else:
            trainer = Executor("1f1b:p=2,m=2", linear(), mse, check_ties=False)

        def step(shift):
            own = x.roll(shift, 0), y.roll(shift, 0)
            trainer.step(Batch(*own) if whole_model else Batch(own[0], target=own[1]))

        for _ in range(10):
            step(0)
        with pytest.raises(ExecutorError, match="different batches"):
            step(rank)


def test_a_cache_that_a_ranks_first_stage_fills_for_its_second_is_refused_by_name():
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*(linear() for _ in range(4)))
            self.place, self.cache = nn.Parameter(data(1)[0]), None

        def train(self, mode=True):
            self.cache = None
            return super().train(mode)

        def forward(self, x, y):
            if not self.training and self.cache is None:
                self.cache = 2 * self.place
            return mse(self.blocks(x + (2 * self.place if self.training else self.cache)), y)

    @on_ranks(2)
    def _(rank):
        with pytest.raises(ExecutorError, match="cannot be cut"):
            Pipeline(Caching(), given := batch(), schedule="zb-v", **QUICK).evaluate(given)
