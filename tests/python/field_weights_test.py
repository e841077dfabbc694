"""Weights, gradients and replicas as real trainers keep them, against the unsplit model."""

import copy

import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, Stage
from ranks import (
    WIDTH,
    assert_same_gradients,
    block,
    chain,
    data,
    linear,
    mse,
    on_ranks,
    twins,
    whole,
)
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from trainers import clip, each_way

CLIP = {"max_grad_norm": 0.01}


def tied_ends(size):
    """Each has its own copy of the matrix that the reference's ends share."""
    parts, reference = twins(size)
    reference[-1][0].weight = reference[0][0].weight
    parts[-1][0].load_state_dict(reference[-1][0].state_dict())
    return parts, reference


def with_ties(parts):
    ends = (0, len(parts) - 1)
    return [Stage(p, tied={"ends": "0.weight"} if i in ends else {}) for i, p in enumerate(parts)]


def check_clipped_steps(way, trainer, parts, reference):
    for _ in range(2):
        x, y = data(2, 8)
        mse(chain(reference, x), y).backward()
        x, y = (t[way.replica] if way.replicas else t.flatten(0, 1) for t in (x, y))
        assert_close(trainer.step(x, target=y, options=CLIP).norm, clip(reference, 0.01))
        assert_same_gradients(parts, reference, way.mine)


class Head(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, output, target):
        return mse(super().forward(output), target)


@pytest.mark.parametrize("closure", [False, True])
def test_the_losss_own_weights_are_scaled_and_clipped(closure):
    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        (head,), (wanted,) = twins(1, Head)
        trainer = way.start(parts, (lambda o, t: head(o, t)) if closure else head)
        for _ in range(2):
            x, y = data(8)
            wanted(chain(reference, x), y).backward()
            norm = clip([*reference, wanted], 0.01)
            assert_close(trainer.step(x, target=y, options=CLIP).norm, norm)
        assert_same_gradients(parts, reference, way.mine)
        assert_same_gradients([head], [wanted], [0] * way.has_last)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_weights_of_a_lambda_are_clipped_and_averaged(reentrant):
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size)

        def call(part):
            if not reentrant:
                return lambda x: part(x)
            return lambda x: part[2](checkpoint(part[1], part[0](x), use_reentrant=True))

        trainer = way.start(list(map(call, parts)), data_parallel=way.replicas)
        check_clipped_steps(way, trainer, parts, reference)


def test_a_weight_that_only_a_reentrant_checkpoint_reaches_is_clipped():
    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        stages = [lambda x, p=p: checkpoint(p, x, use_reentrant=True) for p in parts]
        stages[0] = parts[0]
        check_clipped_steps(way, way.start(stages), parts, reference)


def test_a_weight_made_in_the_second_step_joins_the_others():
    class Growing(nn.Linear):
        def forward(self, x):
            if self.grows and not hasattr(self, "gain"):
                self.gain = nn.Parameter(torch.linspace(1, 2, WIDTH))
            return super().forward(x) * getattr(self, "gain", 1)

    @each_way(4)
    def _(way):
        parts, reference = twins(way.size, lambda: linear(Growing))
        trainer = way.start(parts, data_parallel=way.replicas)
        for Growing.grows in (False, True):
            check_clipped_steps(way, trainer, parts, reference)


def test_found_weights_that_differ_between_replicas_are_refused():
    @each_way(4)
    def _(way):
        torch.manual_seed(way.replica)
        stages = [lambda x, part=part: part(x) for part in twins(way.size)[0]]
        x, y = data(8)
        with way.refuses("differs between the replicas; list it"):
            way.start(stages, data_parallel=way.replicas).step(x, target=y)


def test_an_excluded_weight_is_neither_averaged_nor_clipped():
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size)
        own = torch.zeros((), requires_grad=True)
        trainer = way.start(
            parts,
            lambda o, t: mse(o, t) + own * way.replica,
            data_parallel=way.replicas,
            exclude=[own],
        )
        check_clipped_steps(way, trainer, parts, reference)
        assert not way.has_last or own.grad == 2 * way.replica


def test_a_weight_is_tied_between_fsdp_stages():
    @each_way(4)
    def _(way):
        parts, reference = tied_ends(way.size)
        for index in way.mine:
            fully_shard(parts[index], mesh=way.mesh())
        check_clipped_steps(way, way.start(with_ties(parts)), parts, reference)


def test_wrappers_that_cannot_be_driven_are_refused():
    @each_way(4)
    def _(way):
        parts = twins(way.size)[0]
        for index in way.mine:
            replicate(parts[index], process_group=way.replicas)
        with pytest.raises(NotImplementedError, match=r"under replicate\(\)"):
            way.start(parts)
        wrapped = DistributedDataParallel(block(), process_group=way.replicas)
        ran = []
        wrapped.module.register_forward_hook(lambda *_: ran.append(True))
        x, y = data(8)
        with way.refuses("module that a function calls"):
            way.start([lambda x: wrapped(x)] * way.size).step(x, target=y)
        # Its backward would wait for a replica, which may have failed by then.
        assert not ran


class Conditioned(nn.Linear):
    def forward(self, x, memory):
        return super().forward(x) * memory


def test_a_keyword_input_that_needs_a_gradient_on_two_ranks_is_refused():
    @each_way()
    def _(way):
        parts = twins(way.size, lambda: linear(Conditioned))[0]
        x, y = data(8)
        with way.refuses('keyword input "memory" needs a gradient, and ranks 0 and 1'):
            way.start(parts).step(x, target=y, memory=y.clone().requires_grad_())


def test_a_forgotten_tie_is_refused_and_clones_are_not():
    @each_way()
    def _(way):
        layer = block()
        parts, reference = twins(way.size, lambda: copy.deepcopy(layer))
        check_clipped_steps(way, way.start(parts), parts, reference)
        parts = tied_ends(way.size)[0]
        x, y = data(8)
        way.start(parts, check_ties=False).step(x, target=y)
        last = way.size - 1
        with way.refuses(f"'0.weight' of stage 0 and weight '0.weight' of stage {last} hold"):
            way.start(parts).step(x, target=y)


@pytest.mark.parametrize("shared", ["block", "vector"])
def test_a_forgotten_block_or_vector_among_other_layers_is_refused(shared):
    @each_way()
    def _(way):
        parts = [nn.Sequential(block(), block()) for _ in range(way.size)]
        if shared == "block":
            for part in parts:
                part[1].load_state_dict(parts[0][1].state_dict())
        else:
            parts[-1][1][0].bias.detach().copy_(parts[0][1][0].bias)
        x, y = data(8)
        with way.refuses("hold the same values"):
            way.start(parts).step(x, target=y)


@pytest.mark.parametrize("autocast", [False, True])
def test_one_layer_that_all_stages_repeat_is_no_clone(autocast):
    @each_way()
    def _(way):
        layer = block().float()
        parts = [nn.Sequential(*[copy.deepcopy(layer)] * 2) for _ in range(way.size)]
        x, y = data(8)
        with way.refuses("hold the same values"), torch.autocast("cpu", enabled=autocast):
            way.start(parts).step(x.float(), target=y)
        way = way.again()
        with way.refuses("hold the same values"):
            stages = [
                lambda x, part=part: checkpoint_sequential([*part, nn.Identity()], 3, x, True)
                for part in parts
            ]
            way.start(stages).step(x.float().requires_grad_(), target=y)
        if way.size > 2:
            way = way.again()
            with way.refuses("hold the same values"):
                way.start([layer] * way.size).step(x.float(), target=y)


def test_a_forgotten_tie_is_found_when_it_thaws():
    @each_way()
    def _(way):
        parts = tied_ends(way.size)[0]
        x, y = data(8)
        with way.refuses("hold the same values"):
            trainer = way.start(parts)
            for trains in False, True:
                for part in parts[0], parts[-1]:
                    part[0].weight.requires_grad_(trains)
                trainer.step(x, target=y)


def test_an_optimiser_in_the_backward_is_refused():
    def update(weight):
        weight.detach().sub_(weight.grad)
        weight.grad = None

    @each_way()
    def _(way):
        parts = twins(way.size)[0]
        parts[-1][0].bias.register_post_accumulate_grad_hook(update)
        x, y = data(8)
        with way.refuses("a hook has changed weight '0.bias' of stage . between two microbatches"):
            way.start(parts).step(x, target=y)


@pytest.mark.parametrize("fault", ["decay", "freeze", "load"])
def test_tied_copies_that_part_ways_are_noticed(fault):
    @each_way()
    def _(way):
        parts = tied_ends(way.size)[0]
        x, y = data(8)
        with way.refuses('tied weight "ends"'):
            trainer = way.start(with_ties(parts)).step(x, target=y)
            with torch.no_grad():
                if fault == "freeze":
                    parts[-1][0].weight.requires_grad_(False)
                else:
                    parts[0][0].weight.mul_(0.9999 if fault == "decay" else -1)
            trainer.step(x, target=y)


def test_a_tied_weight_that_is_loaded_once_can_be_aligned():
    @each_way()
    def _(way):
        parts, reference = tied_ends(way.size)
        trainer = way.start(with_ties(parts))
        for model in parts, reference:
            model[0][0].weight.detach().neg_()
        trainer.executor.align_weights()
        check_clipped_steps(way, trainer, parts, reference)


def move_gradients(parts, attribute):
    def move(weight):
        getattr(weight, attribute).add_(weight.grad)
        weight.grad = None

    for weight in nn.ModuleList(parts).parameters():
        setattr(weight, attribute, torch.zeros_like(weight))
        weight.register_post_accumulate_grad_hook(move)


@pytest.mark.parametrize("attribute", ["main_grad", "wide"])
def test_gradients_that_a_hook_moves_are_tied_averaged_and_clipped(attribute):
    @each_way(4)
    def _(way):
        parts, reference = tied_ends(way.size)
        move_gradients(parts, attribute)
        named = {} if attribute == "main_grad" else {"gradient_of": attribute}
        trainer = way.start(with_ties(parts), data_parallel=way.replicas, **named)
        for _ in range(2):
            x, y = data(2, 8)
            mse(chain(reference, x), y).backward()
            trainer.step(x[way.replica], target=y[way.replica], options=CLIP)
            assert_close(trainer.norm, clip(reference, 0.01))
        for index in way.mine:
            actual = [getattr(weight, attribute) for weight in parts[index].parameters()]
            assert_close(actual, [weight.grad for weight in reference[index].parameters()])


def test_gradients_that_a_hook_hides_are_refused():
    @each_way()
    def _(way):
        parts = twins(way.size)[0]
        move_gradients(parts, "wide")
        x, y = data(8)
        with way.refuses("a hook has taken the gradient of .* gradient_of"):
            way.start(parts).step(x, target=y, options=CLIP)


def test_gradients_stay_views_of_the_trainers_flat_buffer():
    @each_way()
    def _(way):
        parts, reference = tied_ends(way.size)
        weights = [weight for index in way.mine for weight in parts[index].parameters()]
        flat = torch.zeros(sum(weight.numel() for weight in weights))
        for weight, view in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
            weight.grad = view.view_as(weight)
        check_clipped_steps(way, way.start(with_ties(parts)), parts, reference)
        wanted = [w.grad.flatten() for index in way.mine for w in reference[index].parameters()]
        assert_close(flat, torch.cat(wanted))


class Branched(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.branch = linear(), linear()

    def forward(self, x, uses):
        return self.trunk(x).tanh() + (self.branch(x) if uses else 0)


@pytest.mark.parametrize("how", ["grad_dtype", "ddp", "fsdp"])
def test_a_weight_that_one_replica_uses_or_none(how):
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size, Branched)
        stages, options = list(parts), {}
        for index in way.mine:
            if how == "ddp":
                stages[index] = DistributedDataParallel(parts[index], process_group=way.replicas)
            elif how == "fsdp":
                fully_shard(parts[index], mesh=way.mesh())
        dtype = torch.float32 if how == "grad_dtype" else torch.float64
        if how == "grad_dtype":
            options["data_parallel"] = way.replicas
            for weight in nn.ModuleList([*parts, *reference]).float().parameters():
                weight.grad_dtype = torch.float64
        trainer = way.start(stages, **options)
        for uses in ([False, True], [False, False]):
            nn.ModuleList([*parts, *reference]).zero_grad()
            x, y = (each.to(dtype) for each in data(2, 8))
            for replica in range(2):
                (mse(chain(reference, x[replica], uses=uses[replica]), y[replica]) / 2).backward()
            trainer.step(x[way.replica], target=y[way.replica], uses=uses[way.replica])
            assert_same_gradients(parts, reference, way.mine, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("thaws", [False, True])
def test_a_weight_that_thaws_or_freezes_under_ddp_is_averaged_or_left_out(thaws):
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size, Branched)
        both, stages = nn.ModuleList([*parts, *reference]), list(parts)
        for index in way.mine:
            parts[index].trunk.weight.requires_grad_(not thaws)
            stages[index] = DistributedDataParallel(parts[index], process_group=way.replicas)
        trainer = way.start(stages)
        for trains, uses in (not thaws, True), (thaws, True), (thaws, False), (not thaws, True):
            both.zero_grad()
            for part in both:
                part.trunk.weight.requires_grad_(trains)
            x, y = data(2, 8)
            for replica in range(2):
                output = chain(reference, x[replica], uses=uses or replica == 0)
                (mse(output, y[replica]) / 2).backward()
            trainer.step(x[way.replica], target=y[way.replica], uses=uses or way.replica == 0)
            assert_same_gradients(parts, reference, way.mine)


def test_a_sparse_embedding_under_ddp_is_averaged_though_one_replica_skips_it():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = nn.Embedding(9, WIDTH, sparse=True), linear()

        def forward(self, x, looks_up):
            return self.layer(x + self.table(torch.tensor(3)) if looks_up else x)

    @on_ranks(2)
    def _(rank):
        (part,), (reference,) = twins(1, Lookup)
        executor = Executor("gpipe:p=1,m=2", DistributedDataParallel(part), mse)
        for uses in [True, True], [True, False]:
            nn.ModuleList([part, reference]).zero_grad()
            x, y = data(2, 4)
            for replica in range(2):
                (mse(reference(x[replica], uses[replica]), y[replica]) / 2).backward()
            executor.step(Batch(x[rank], target=y[rank], looks_up=uses[rank]))
            assert part.table.weight.grad.is_sparse
            for ours, theirs in zip(part.parameters(), reference.parameters(), strict=True):
                assert_close(ours.grad.to_dense(), theirs.grad.to_dense())


def test_an_expert_shard_with_no_token_still_joins_the_norm():
    class Experts(nn.Module):
        def __init__(self, table):
            super().__init__()
            self.table = nn.Parameter(table)

        def forward(self, x, uses):
            return x * self.table.to_local()[0] if uses else x * torch.ones(())

    @each_way(4)
    def _(way):
        tables = torch.randn(way.size, 2, WIDTH)
        parts = [Experts(distribute_tensor(each, way.mesh(), [Shard(0)])) for each in tables]
        x, y = data(8)
        mse(x * tables.requires_grad_()[:, 0].prod(0), y).backward()
        trainer = way.start(parts).step(x, target=y, uses=way.replica == 0, options=CLIP)
        assert_close(trainer.norm, tables.grad.norm())


def test_bfloat16_gradients_are_summed_without_loss():
    @each_way()
    def _(way):
        parts, reference = twins(way.size, linear)
        x, y = (each.bfloat16().expand(512, -1) for each in data(1))
        mse(chain([p.bfloat16().double() for p in reference], x.double()), y.double()).backward()
        errors = {}
        for wide in (True, False):
            nn.ModuleList(parts).bfloat16().zero_grad()
            trainer = way.again(512).start(parts, sum_in_float32=wide).step(x, target=y)
            actual, wanted = (each[way.mine[0]].weight.grad for each in (parts, reference))
            errors[wide] = (actual - wanted).norm() / wanted.norm()
            weights = len(way.mine) * (WIDTH + 1) * WIDTH
            assert trainer.executor.gradient_sum_bytes == 4 * weights * wide
        assert errors[True] < 0.02 < errors[False]


class Forks(nn.Module):
    """Hands on a second tensor, which the next stage may not use."""

    def __init__(self):
        super().__init__()
        self.trunk, self.branch = linear(), linear()

    def forward(self, x, aside=None, uses=False):
        x = x + aside if uses and aside is not None else x
        return self.trunk(x).tanh(), self.branch(x)


@pytest.mark.parametrize("on", ["cpu", "sim-nccl"])
def test_a_branch_that_comes_and_goes_has_a_gradient_only_when_it_is_used(on):
    @each_way(on=on)
    def _(way):
        parts, reference = twins(way.size, Forks)
        trainer = way.start(parts, lambda o, t: mse(o[0], t), shapes="static")
        for uses in (True, False, True, False):
            nn.ModuleList([*parts, *reference]).zero_grad()
            x, y = data(8)
            mse(chain(reference, x, uses=uses)[0], y).backward()
            trainer.step(x, target=y, uses=uses)
            assert_same_gradients(parts, reference, way.mine)
        assert parts[0].branch.weight.grad is None


def test_a_microbatch_whose_loss_is_a_constant_in_the_first_step():
    def loss(output, target):
        has_labels = (target >= 0).any()
        return nn.functional.cross_entropy(output, target) if has_labels else torch.zeros(())

    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        trainer = way.start_on_whole_batch(parts, loss, shapes="static")
        for unlabelled in 2, 0, 2:
            x, y = data(8)[0], torch.randint(6, (8,))
            y[:unlabelled] = -100
            loss(chain(reference, x), y).backward()
            trainer.step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)


def test_freezing_a_stage_later_is_agreed_again_or_refused():
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size)
        x, y = data(8)
        with way.refuses("replicas disagree on the number of trainable weights"):
            trainer = way.start(parts, data_parallel=way.replicas, shapes="static")
            check_clipped_steps(way, trainer, parts, reference)
            for model in parts, reference:
                model[0].requires_grad_(False).zero_grad()
            check_clipped_steps(way, trainer, parts, reference)
            parts[1][0].requires_grad_(way.replica == 0)
            trainer.step(x, target=y)


@pytest.mark.parametrize("how", ["data_parallel", "ddp", "fsdp"])
def test_uneven_replicas_weigh_every_row_alike(how):
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size)
        stages = list(parts)
        for index in way.mine:
            if how == "ddp":
                stages[index] = DistributedDataParallel(parts[index], process_group=way.replicas)
            elif how == "fsdp":
                fully_shard(parts[index], mesh=way.mesh())
        replicas = way.replicas if how == "data_parallel" else None
        trainer = way.start_on_whole_batch(stages, data_parallel=replicas, share_loss=True)
        for _ in range(2):
            x, y = data(16)
            (wanted := mse(chain(reference, x), y)).backward()
            trainer.step(x.split(12)[way.replica], target=y.split(12)[way.replica])
            assert replicas is None or trainer.loss == pytest.approx(wanted.item())
        assert_same_gradients(parts, reference, way.mine)


def test_replicas_start_from_the_first_ones_buffers():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            self.register_buffer("gain", torch.rand(WIDTH))
            self.register_buffer("kept", torch.rand(WIDTH) > 0.2)

        def forward(self, x):
            return super().forward(x) * self.gain * self.kept

    @each_way(4)
    def _(way):
        parts, reference = twins(way.size, Scaled)
        for buffer in nn.ModuleList(parts * way.replica).buffers():
            buffer.zero_()
        check_clipped_steps(way, way.start(parts, data_parallel=way.replicas), parts, reference)


def test_sparse_gradients_stay_sparse():
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size)
        parts[0] = nn.Embedding(40, WIDTH, sparse=True)
        reference[0] = copy.deepcopy(parts[0])
        ids, y = torch.randint(40, (2, 8)), data(2, 8)[1]
        # A row that is looked up counts for SparseAdam even if its gradient is zero.
        mask = torch.arange(8).view(8, 1) % 2
        (((chain(reference, ids) - y) * mask).square().mean()).backward()
        trainer = way.start(
            parts, lambda o, t: ((o - t[0]) * t[1]).square().mean(), data_parallel=way.replicas
        )
        trainer.step(ids[way.replica], target=(y[way.replica], mask))
        if way.rank == 0:
            assert_close(parts[0].weight.grad, reference[0].weight.grad.coalesce())


@pytest.mark.parametrize("broadcasts", [False, True])
def test_ddp_replicas_may_accumulate_over_unequal_numbers_of_steps(broadcasts):
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size)
        stages = list(parts)
        for index in way.mine:
            parts[index].register_buffer("unused", torch.zeros(1))
            stages[index] = DistributedDataParallel(
                parts[index], process_group=way.replicas, broadcast_buffers=broadcasts
            )
        trainer = way.start(stages)
        for x, y in [data(4, 8) for _ in range(4)]:
            assert trainer.executor.measured_costs is None
            (2 * mse(chain(reference, x), y)).backward()
            for part in range(1, 3 * way.replica):
                with stages[way.mine[0]].no_sync(), stages[way.mine[-1]].no_sync():
                    trainer.step(x[part + 1], target=y[part + 1])
            trainer.step(x[way.replica], target=y[way.replica])
        assert_same_gradients(parts, reference, way.mine)
        digests = [None] * 4
        dist.all_gather_object(digests, trainer.executor.plan.digest)
        assert trainer.executor.measured_costs is not None and len(set(digests)) == 1


@pytest.mark.parametrize("on", ["cpu", "sim-nccl"])
def test_data_parallel_replicas_may_accumulate_over_unequal_numbers_of_steps(on):
    @each_way(4, on)
    def _(way):
        parts, reference = twins(way.size)
        trainer = way.start(parts, data_parallel=way.replicas)
        for x, y in [data(4, 8) for _ in range(2)]:
            (2 * mse(chain(reference, x), y)).backward()
            for part in range(1, 3 * way.replica):
                trainer.step(x[part + 1], target=y[part + 1], options={"reduce_gradients": False})
            trainer.step(x[way.replica], target=y[way.replica])
        assert_same_gradients(parts, reference, way.mine)


def test_fsdp_accumulates_over_schedules_of_different_lengths():
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size)
        for index in way.mine:
            fully_shard(parts[index], mesh=way.mesh())
        for microbatches, last in (4, False), (2, True):
            x, y = data(2, 8)
            mse(chain(reference, x), y).backward()
            trainer = way.again(microbatches).start(parts)
            trainer.step(x[way.replica], target=y[way.replica], options={"reduce_gradients": last})
        for index in way.mine:
            assert_close(whole(parts[index][0].weight.grad), reference[index][0].weight.grad)


class FusedProduct(torch.autograd.Function):
    """Adds its weight's gradient to `main_grad` itself, as Megatron's layers do."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x.detach(), weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        ctx.weight.main_grad += gradient.T @ ctx.x
        return gradient @ ctx.weight, None


def test_a_main_grad_that_no_hook_fills_is_clipped_and_averaged():
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size, lambda: nn.Linear(WIDTH, WIDTH, bias=False))
        for part in parts:
            part.weight.main_grad = torch.zeros_like(part.weight)
            part.forward = lambda x, weight=part.weight: FusedProduct.apply(x, weight)
        x, y = data(2, 8)
        mse(chain(reference, x), y).backward()
        trainer = way.start(parts, data_parallel=way.replicas)
        trainer.step(x[way.replica], target=y[way.replica], options=CLIP)
        assert_close(trainer.norm, clip(reference, 0.01))
        for index in way.mine:
            assert_close(parts[index].weight.main_grad, reference[index].weight.grad)


def test_fsdp_with_a_divide_factor_needs_a_reduction():
    @each_way(4, interfaces=["executor"])
    def _(way):
        parts, reference = twins(way.size)
        for index in way.mine:
            fully_shard(parts[index], mesh=way.mesh()).set_gradient_divide_factor(1.0)
            parts[index].set_force_sum_reduction_for_comms(True)
        loss = nn.MSELoss(reduction="sum")
        with pytest.raises(ValueError, match="divide factor"):
            way.start(parts, loss)
        x, y = data(2, 8)
        loss(chain(reference, x), y).backward()
        way.start(parts, loss, reduction="sum").step(x[way.replica], target=y[way.replica])
        assert_same_gradients(parts, reference, way.mine)


def test_a_large_tied_weight_starts_from_its_first_copy():
    @on_ranks(2)
    def _(rank):
        layer = nn.Linear(2049, 1031, bias=False)
        wanted = layer.weight.detach().clone()
        layer.weight.detach().add_(rank)
        Executor("1f1b:p=2,m=2", Stage(layer, tied={"table": "weight"}), mse)
        assert torch.equal(layer.weight, wanted)


def test_a_forgotten_tie_through_a_transposed_view_is_refused():
    @each_way()
    def _(way):
        parts, (x, y) = twins(way.size)[0], data(8)
        parts[-1][2].weight = nn.Parameter(parts[0][0].weight.t())
        with way.refuses("hold the same values"):
            way.start(parts).step(x, target=y)
