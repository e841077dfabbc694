"""Clipping and optimisers that take one rank's gradients for the whole model's."""

import contextlib
import copy
import math

import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError
from ranks import WIDTH, chain, data, mse, on_ranks, twins, whole
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from trainers import Way, each_way

OWN_NUMBER = "goes by a number that is worked out from this rank's gradients alone"


def gradients(weights):
    return [each.grad for each in weights]


def clip_together(weights):
    torch._foreach_mul_(gradients(weights), 0.3)


def clip_each(weights):
    for each in weights:
        each.grad.data.div_(each.grad.norm())


def clip_each_in_one_kernel(weights):
    torch._foreach_div_(gradients(weights), torch._foreach_norm(gradients(weights)))


def clip_each_from_a_stack(weights):
    norms = torch.stack([each.grad.norm() for each in weights])
    for each, norm in zip(weights, norms, strict=True):
        each.grad.div_(norm)


def clip_one_layer(weights):
    nn.utils.clip_grad_norm_(weights[:2], 1e-3)


def clip_each_layer(weights):
    for first in range(0, len(weights), 2):
        clip_one_layer(weights[first:])


def decay(weights):
    for each in weights:
        each.grad.add_(each.detach())


def log_own_norm(weights):
    nn.utils.get_total_norm(gradients(weights)).item()


def log_after_the_update(weights):
    norm = nn.utils.get_total_norm(gradients(weights))
    torch.optim.SGD(weights, 0.01).step()
    norm.item()


def clip_by_pytorch(weights):
    nn.utils.clip_grad_norm_(weights, 1e9, foreach=True)


def clip_by_hand(weights):
    norm = sum(each.grad.square().sum() for each in weights).sqrt()
    for each in weights:
        each.grad = each.grad / norm.clamp(min=1e9)


def ascend(weights):
    norm = torch.cat([each.grad.flatten() for each in weights]).norm()
    for each in weights:
        each.data.add_(each.grad * (0.05 / norm))


def clip_on_the_host(weights):
    norm = host_norm(weights)
    for each in weights:
        each.grad.data.mul_(1e-3 / norm)


def own_weights(way, parts):
    return [each for index in way.mine for each in parts[index].parameters()]


def train(way, edit, dtype=None, first=0, in_place=False, **options):
    parts = nn.ModuleList(twins(way.size)[0]).to(dtype)
    optimizer = torch.optim.SGD(weights := own_weights(way, parts), 0.01)
    trainer = way.start(parts, **options)
    for step in range(9):
        x, y = (each.to(dtype) for each in data(8))
        trainer.step(x, target=y)
        if step >= first:
            edit(weights)
        optimizer.step()
        optimizer.zero_grad(set_to_none=not in_place)
        trainer.executor.synchronize()
    return trainer.executor.step_count


@pytest.mark.parametrize("edit", [clip_by_pytorch, clip_by_hand, clip_one_layer, ascend])
@pytest.mark.parametrize("on", ["cpu", "sim"])
def test_a_statistic_of_one_ranks_gradients_is_refused_before_the_first_update(on, edit):
    @each_way(on=on)
    def _(way):
        parts, (x, y) = nn.ModuleList(twins(way.size)[0]), data(8)
        optimizer = torch.optim.SGD(weights := own_weights(way, parts), 0.01)
        trainer = way.start(parts)
        trainer.step(x, target=y)
        edit(weights)
        before = copy.deepcopy(weights)
        with pytest.raises(ExecutorError, match=f"in {edit.__name__} .*{OWN_NUMBER}"):
            optimizer.step()
        assert_close(weights, before, rtol=0, atol=0)
        dist.barrier()
        with pytest.raises(ExecutorError, match=OWN_NUMBER):
            trainer.step(x, target=y)


@pytest.mark.parametrize("call", ["synchronize", "close"])
def test_without_an_optimiser_the_next_call_fails(call):
    @on_ranks(2)
    def _(rank):
        part, (x, y) = twins(2)[0][rank], data(8)
        executor = Executor("1f1b:p=2,m=2", part, mse)
        executor.step(Batch(x, target=y))
        executor.evaluate(Batch(x, target=y))
        dist.barrier()
        ascend(list(part.parameters()))
        with pytest.raises(ExecutorError, match=OWN_NUMBER):
            getattr(executor, call)()


def test_one_that_starts_later_is_found():
    @each_way()
    def _(way):
        with way.refuses("this rank's weights or gradients alone"):
            train(way, ascend, first=5)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("on", ["cpu", "sim"])
def test_ranks_whose_hosts_each_clip_by_their_own_norm_are_refused(on, in_place):
    @each_way(on=on)
    def _(way):
        with way.refuses(r"after step \d the gradients were multiplied by .* on rank \d and by"):
            train(way, clip_on_the_host, in_place=in_place)


def test_other_edits_of_the_gradients_are_not():
    @each_way(interfaces=["executor"])
    def _(way):
        by_weight = clip_each, clip_each_in_one_kernel, clip_each_from_a_stack
        for edit in *by_weight, clip_together, clip_each_layer, decay, log_own_norm:
            assert train(way, edit) == 9
        assert train(way, clip_together, torch.bfloat16) == 9
        assert train(way, clip_by_pytorch, check_updates=False) == 9


def clip_if_over_a_bound(weights):
    if (norm := nn.utils.get_total_norm(gradients(weights))) > 1e9:
        torch._foreach_mul_(gradients(weights), 1e9 / norm)


def test_a_branch_by_one_ranks_norm_is_refused_before_any_rank_takes_it():
    def reduced(weights):
        dist.all_reduce(square := nn.utils.get_total_norm(gradients(weights)).square())
        assert square < 1e9

    def only_tested(weights):
        norm = nn.utils.get_total_norm(gradients(weights))
        assert norm > 0 and norm.isfinite()

    @each_way()
    def _(way):
        assert train(way, reduced) == train(way, only_tested) == 9
        with way.refuses(f"in clip_if_over_a_bound .*{OWN_NUMBER}"):
            train(way, clip_if_over_a_bound)


@pytest.mark.parametrize(
    ("read", "options", "warns"),
    [
        (log_own_norm, {}, True),
        (log_after_the_update, {}, True),
        (lambda weights: host_norm(weights), {}, True),
        (lambda weights: [each.grad.square().sum().tolist() for each in weights], {}, True),
        (lambda weights: [(each.grad - 1).norm().item() for each in weights], {}, False),
        (lambda weights: dist.all_reduce(torch.tensor(host_norm(weights))), {}, False),
        (log_own_norm, {"max_grad_norm": math.inf}, False),
    ],
)
def test_a_host_that_reads_its_own_norms_is_told_of_the_whole_one(read, options, warns, capfd):
    @on_ranks(2)
    def _(rank):
        part, (x, y) = twins(2)[0][rank], data(8)
        executor = Executor("1f1b:p=2,m=2", part, mse)
        for _ in range(3):
            executor.step(Batch(x, target=y), **options)
            read(list(part.parameters()))
            torch.optim.SGD(part.parameters(), 0.01).step()

    assert capfd.readouterr().err.count("do not add up to the model's") == 2 * warns


class Adversarial(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.is_on = nn.Linear(WIDTH, 1), False

    def forward(self, output, target):
        return mse(output, target) - (self.critic(output).mean() if self.is_on else 0)


@pytest.mark.parametrize("as_closure", [False, True])
@pytest.mark.parametrize("remedy", [None, "exclude", "train it too"])
def test_a_norm_may_not_count_a_critic_that_the_update_passes_over(remedy, as_closure):
    @on_ranks(2)
    def _(rank):
        part, loss, (x, y) = twins(2)[0][rank], Adversarial(), data(8)
        critic = list(loss.parameters())
        optimizer = torch.optim.SGD([*part.parameters(), *critic * (remedy == "train it too")], 0.1)
        of_critic = torch.optim.SGD(critic, 0.1)
        options = {"reduction": "mean", "exclude": critic * (remedy == "exclude")}
        executor = Executor("1f1b:p=2,m=2", part, loss.forward if as_closure else loss, **options)
        refusal = pytest.raises(ExecutorError, match=r"counted the gradient of .*critic.*`exclude`")
        with contextlib.nullcontext() if remedy else refusal:
            for step in range(7):
                loss.is_on = step >= 5
                executor.step(Batch(x, target=y), max_grad_norm=1)
                optimizer.step()
                optimizer.zero_grad()
                of_critic.zero_grad()
                loss.critic(y).mean().backward()
                of_critic.step()
                of_critic.zero_grad()


def test_the_views_of_a_flat_buffer_are_told_apart():
    @on_ranks(2)
    def _(rank):
        part, (x, y) = twins(2)[0][rank], data(8)
        weights = list(part.parameters())
        flat = torch.zeros(sum(sizes := [each.numel() for each in weights]))
        for weight, view in zip(weights, flat.split(sizes), strict=True):
            weight.grad = view.view_as(weight)
        executor = Executor("1f1b:p=2,m=2", part, mse)
        executor.step(Batch(x, target=y))
        clip_each(weights)
        executor.step(Batch(x, target=y))
        dist.barrier()
        flat.div_(flat.norm())
        with pytest.raises(ExecutorError, match=OWN_NUMBER):
            executor.synchronize()


@pytest.mark.parametrize("shard", [False, True])
def test_a_norm_counts_as_whole_once_it_is_reduced_over_the_pipeline(shard):
    @on_ranks(4)
    def _(rank):
        way = Way("1f1b", "executor")
        (parts, reference), (x, y) = twins(2), data(8)
        part = fully_shard(parts[way.rank], mesh=way.mesh()) if shard else parts[way.rank]
        trainer = way.start(parts, **{} if shard else {"data_parallel": way.replicas})
        weights = list(part.parameters())

        def clip(group):
            square = whole(nn.utils.get_total_norm(gradients(weights))).square()
            dist.all_reduce(square, group=group)
            nn.utils.clip_grads_with_norm_(weights, 1e-3, square.sqrt())

        trainer.step(x, target=y)
        clip(way.group)
        trainer.executor.synchronize()
        mse(chain(reference, x), y).backward()
        nn.utils.clip_grad_norm_(nn.ModuleList(reference).parameters(), 1e-3)
        wanted = gradients(reference[way.rank].parameters())
        assert_close(list(map(whole, gradients(weights))), wanted)

        trainer.step(x, target=y)
        nn.utils.clip_grad_norm_(weights, 1e-3) if shard else clip(way.replicas)
        dist.barrier()
        with pytest.raises(ExecutorError, match=OWN_NUMBER):
            trainer.executor.synchronize()


def test_a_norm_that_is_only_measured_must_be_reduced_too():
    @on_ranks(2)
    def _(rank):
        part, (x, y) = twins(2)[0][rank], data(8)
        optimizer = torch.optim.SGD(part.parameters(), 0.01)
        executor = Executor("1f1b:p=2,m=2", part, mse)
        executor.step(Batch(x, target=y))
        norm = nn.utils.clip_grad_norm_(part.parameters(), math.inf)
        optimizer.step()
        dist.all_reduce(norm.square())
        executor.step(Batch(x, target=y))
        dist.barrier()
        nn.utils.clip_grad_norm_(part.parameters(), math.inf)
        with pytest.raises(ExecutorError, match="read its `grad_norm`"):
            executor.step(Batch(x, target=y))


class Normalised(torch.optim.Optimizer):
    """Divides by a running norm, which the host adds up over `span` weights at a time."""

    def __init__(self, weights, span, reduce=None):
        super().__init__(weights, {"lr": 0.01})
        self.span, self.reduce, self.squares = span, reduce, {}
        self.calls = torch.zeros(())

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            for start in range(0, len(group["params"]), self.span):
                weights = group["params"][start : start + self.span]
                square = torch.tensor(sum(each.grad.square().sum().item() for each in weights))
                if self.reduce:
                    self.reduce(square)
                self.squares[start] = self.squares.get(start, 0) + square.item()
                for each in weights:
                    each.add_(each.grad, alpha=-group["lr"] / self.squares[start] ** 0.5)


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 2))


@pytest.mark.parametrize("masters", [False, True])
@pytest.mark.parametrize("on", ["cpu", "sim"])
def test_an_optimiser_that_couples_its_weights_is_refused_before_it_moves_any(on, masters):
    @each_way(on=on)
    def _(way):
        parts, (x, y) = nn.ModuleList(twins(way.size)[0]), data(8)
        weights = own_weights(way, parts)
        updated = [each.detach().clone() for each in weights] if masters else weights
        optimizer = Normalised(updated, span=99)
        optimizer.model, optimizer.closure = parts, lambda: parts
        warm_up(optimizer)
        trainer = way.start(parts)
        trainer.step(x, target=y)
        for master, weight in zip(updated, weights, strict=True):
            master.grad = weight.grad.clone()
        with pytest.raises(ExecutorError, match="Normalised moves a weight by other weights'"):
            optimizer.step()
        assert (optimizer.calls, optimizer.squares) == (0, {})


@pytest.mark.parametrize("span", [1, 2, 99])
def test_one_that_keeps_to_a_layer_or_reduces_gives_the_unsplit_models_weights(span):
    @on_ranks(2)
    def _(rank):
        (parts, reference), (x, y) = twins(2), data(8)
        ours = Normalised(parts[rank].parameters(), span, dist.all_reduce if span > 2 else None)
        theirs = Normalised(nn.ModuleList(reference).parameters(), span)
        rates = [warm_up(each) for each in (ours, theirs)]
        with Executor("1f1b:p=2,m=2", parts[rank], mse) as executor:
            for _ in range(4):
                executor.step(Batch(x, target=y))
                mse(chain(reference, x), y).backward()
                state = torch.get_rng_state()
                for each in rates:
                    each.optimizer.step()
                    each.optimizer.zero_grad()
                    each.step()
                assert torch.equal(torch.get_rng_state(), state)
        assert ours.calls == 4
        assert_close(parts[rank].state_dict(), reference[rank].state_dict())


def test_lbfgs_is_refused():
    @on_ranks(2)
    def _(rank):
        part, (x, y) = twins(2)[0][rank], data(8)
        optimizer = torch.optim.LBFGS(part.parameters())
        executor = Executor("1f1b:p=2,m=2", part, mse, share_loss=True)

        def closure():
            optimizer.zero_grad()
            return executor.step(Batch(x, target=y)).loss

        with pytest.raises(ExecutorError, match=OWN_NUMBER):
            optimizer.step(closure)


def host_norm(weights):
    return math.hypot(*(each.grad.norm().item() for each in weights))


def fold_into_the_rate(weights, step):
    rate = 1e-3 / host_norm(weights)
    print([(each.grad / 2).mean() for each in weights])
    for each in weights:
        each.data.add_(each.grad, alpha=-rate)


def clip_a_flat_copy(weights, step):
    flat = torch.cat([each.grad.flatten() for each in weights])
    flat.mul_(1e-3 / flat.norm().item())
    for each, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
        each.data.sub_(part.view_as(each))


def skip_nans(weights, step):
    if step == 6 and dist.get_rank() == 0:
        weights[0].grad[0].mul_(math.nan)
    if not all(each.grad.isfinite().all() for each in weights):
        for each in weights:
            each.grad.zero_()
    torch.optim.Adam(weights).step()


def log_and_follow_each_ranks_own_rate(weights, step):
    host_norm(weights)
    torch.optim.SGD(weights, 0.01 * (1 + dist.get_rank()) / (1 + step)).step()


def update_by_hand(way, update):
    parts = nn.ModuleList(twins(way.size)[0])
    trainer = way.start(parts)
    for step in range(8):
        x, y = data(8)
        trainer.step(x, target=y)
        update(own_weights(way, parts), step)
        parts.zero_grad()
    return trainer.executor.step_count


@pytest.mark.parametrize("on", ["cpu", "sim"])
@pytest.mark.parametrize("update", [fold_into_the_rate, clip_a_flat_copy, skip_nans])
def test_hosts_that_read_their_gradients_and_then_update_differently_are_refused(update, on):
    @each_way(on=on)
    def _(way):
        with way.refuses("rank 0 has skipped" if update is skip_nans else "has rescaled its"):
            update_by_hand(way, update)


def test_they_may_log_them_and_have_rates_of_their_own():
    @each_way()
    def _(way):
        assert update_by_hand(way, log_and_follow_each_ranks_own_rate) == 8


def test_a_rank_whose_layers_are_frozen_for_a_while_has_skipped_nothing():
    @each_way()
    def _(way):
        parts = nn.ModuleList(twins(way.size)[0])
        trainer = way.start(parts)
        for step in range(6):
            for index, part in enumerate(parts):
                part.requires_grad_(step % 2 == 0 or way.schedule.placement[index] == 1)
            x, y = data(8)
            trainer.step(x, target=y)
            if weights := [each for each in own_weights(way, parts) if each.requires_grad]:
                log_and_follow_each_ranks_own_rate(weights, 0)
            parts.zero_grad()
        assert trainer.executor.step_count == 6


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_optimiser_is_checked_too():
    @on_ranks(2)
    def _(rank):
        (parts, reference), (x, y) = twins(2), data(8)
        executor = Executor("1f1b:p=2,m=2", parts[rank], mse)
        executor.step(Batch(x, target=y))
        mse(chain(reference, x), y).backward()
        torch.compile(torch.optim.Adam(parts[rank].parameters()).step, backend="aot_eager")()
        torch.optim.Adam(reference[rank].parameters()).step()
        assert_close(parts[rank].state_dict(), reference[rank].state_dict())
        executor.step(Batch(x, target=y))
        with pytest.raises(ExecutorError, match="Normalised moves a weight"):
            torch.compile(Normalised(parts[rank].parameters(), 99).step, backend="aot_eager")()


def test_a_statistic_of_one_kind_of_weights_is_refused():
    @each_way()
    def _(way):
        with way.refuses(OWN_NUMBER):
            train(way, lambda weights: clip_by_pytorch(weights[1::2]))


def test_so_is_one_of_each_of_several_blocks_which_may_go_on_in_another_rank():
    def clip_blocks(weights):
        for first in range(0, len(weights), 4):
            clip_by_pytorch(weights[first : first + 4])

    @on_ranks(2)
    def _(rank):
        part, (x, y) = nn.Sequential(*twins(4)[0]), data(8)
        executor = Executor("1f1b:p=2,m=2", part, mse, check_ties=False)
        executor.step(Batch(x, target=y))
        dist.barrier()
        clip_blocks(list(part.parameters()))
        with pytest.raises(ExecutorError, match=OWN_NUMBER):
            executor.synchronize()


def test_so_is_an_optimiser_that_would_couple_this_ranks_one_weight_to_others():
    @on_ranks(2)
    def _(rank):
        part, (x, y) = twins(2)[0][rank], data(8)
        executor = Executor("1f1b:p=2,m=2", part, mse)
        executor.step(Batch(x, target=y))
        with pytest.raises(ExecutorError, match="Normalised moves a weight"):
            Normalised([part[0].weight], span=99).step()
