"""Elements that a trainer picks between steps, by their weights, gradients or state."""

import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError
from ranks import block, data, everywhere, mse, on_ranks, transport
from torch import nn
from torch.nn.utils import prune


def by_places(scores):
    joined = torch.cat([each.flatten() for each in scores])
    mask = torch.zeros_like(joined)
    mask[joined.topk(len(joined) // 2).indices] = 1
    parts = mask.split([each.numel() for each in scores])
    return [part.view_as(each) for part, each in zip(parts, scores, strict=True)]


def by_a_bound(scores, over_ranks=False):
    bound = torch.cat([each.flatten() for each in scores]).mean()
    if over_ranks:
        dist.all_reduce(bound)
    return [(each > bound).to(each.dtype) for each in scores]


def by_shares(scores):
    total = sum(each.sum() for each in scores)
    return [each / total for each in scores]


def train(pick, scoring_steps, updates=False):
    stage, (x, y) = nn.Sequential(block(), block()), data(8)
    executor, weights = Executor("1f1b:p=2,m=2", stage, mse), list(stage.parameters())
    optimizer, scores = torch.optim.SGD(weights), [torch.zeros_like(each) for each in weights]
    for _ in range(scoring_steps):
        executor.step(Batch(x, target=y))
        for score, weight in zip(scores, weights, strict=True):
            score += weight.grad.square()
        if updates:
            optimizer.step()
        optimizer.zero_grad()
    masks = pick(scores)
    for _ in range(2):
        executor.step(Batch(x, target=y))
        for mask, weight in zip(masks, weights, strict=True):
            weight.grad.mul_(mask)
        optimizer.step()
    return masks


@pytest.mark.parametrize(
    ("scoring_steps", "updates"), [(1, False), (6, False), (200, False), (6, True)]
)
@pytest.mark.parametrize("pick", [by_places, by_a_bound, by_shares])
def test_one_that_is_picked_among_a_ranks_own_scores_is_refused(pick, scoring_steps, updates):
    @on_ranks(2)
    def _(rank):
        with pytest.raises(ExecutorError, match="gradients alone"):
            train(pick, scoring_steps, updates)


@pytest.mark.parametrize(
    "pick",
    [
        lambda scores: by_a_bound(scores, over_ranks=True),
        lambda scores: [by_places([each])[0] for each in scores],
    ],
    ids=["over the ranks", "in each weight"],
)
def test_any_other_is_allowed(pick):
    @on_ranks(2)
    def _(rank):
        assert not all(each.all() for each in train(pick, 6))


def flat(tensors):
    return torch.cat([each.detach().abs().flatten() for each in tensors])


def matrices(stage):
    return [each.weight for each in stage.modules() if isinstance(each, nn.Linear)]


def zero_below(stage, bound):
    for weight in matrices(stage):
        weight.data.mul_(weight.abs() > bound)


def with_pytorchs_pruning(stage, optimizer):
    layers = [(each, "weight") for each in stage.modules() if isinstance(each, nn.Linear)]
    prune.global_unstructured(layers, prune.L1Unstructured, amount=0.5)


def by_a_number_that_python_has_read(stage, optimizer):
    zero_below(stage, flat(matrices(stage)).kthvalue(20).values.item())


def by_slices_of_one_vector(stage, optimizer):
    scores = torch.zeros(4, len(matrices(stage)[0].flatten()))
    for row, weight in zip(scores, matrices(stage), strict=True):
        row[:] = weight.data.abs().flatten()
    zero_below(stage, scores.flatten().sort().values[20])


def by_the_optimisers_state(stage, optimizer):
    scores = [optimizer.state[each]["exp_avg_sq"] for each in matrices(stage)]
    for weight, mask in zip(matrices(stage), by_places(scores), strict=True):
        weight.data *= mask


def into_masks_for_the_forward(stage, optimizer):
    stage.masks = by_a_bound([each.detach().abs() for each in matrices(stage)])


def into_new_values(stage, optimizer):
    bound = flat(matrices(stage)).quantile(0.3)
    for weight in matrices(stage):
        weight.data = weight.data.where(weight.abs() > bound, 0)


def by_a_penalty_on_their_common_norm(stage, optimizer):
    sum(each.square().sum() for each in stage.parameters()).sqrt().backward()


def onto_a_common_ball(stage, optimizer):
    norm = flat(stage.parameters()).norm()
    for weight in stage.parameters():
        weight.data *= 3 / norm


def by_pythons_max_of_scores(stage, optimizer):
    scores = [optimizer.state[each]["exp_avg_sq"] for each in stage.parameters()]
    most = max(each.max() for each in scores)
    stage.importance = [each / most for each in scores]


def beside_a_log_of_pythons_max(stage, optimizer):
    stage.log = max(each.grad.abs().max() for each in stage.parameters()).item()
    for weight in matrices(stage):
        weight.data /= max(weight.data.max(), -weight.data.min())
    zero_below(stage, 0.2)


def arrays(stage):
    return [np.abs(each.detach().cpu().numpy()) for each in matrices(stage)]


def by_numpys_masks(stage, optimizer):
    scores = arrays(stage)
    bound = np.median(np.concatenate(scores, axis=None))
    for weight, score in zip(matrices(stage), scores, strict=True):
        weight.data *= torch.tensor(np.where(score > bound, 1.0, 0.0))


def by_numpys_bound(stage, optimizer):
    zero_below(stage, np.median(np.concatenate(arrays(stage), axis=None)))


def with_numpy_within_each_weight(stage, optimizer):
    for index, weight in enumerate(matrices(stage)):
        score = np.abs(weight.detach().numpy())
        bound = np.median(score)
        weight.data *= torch.from_numpy(score > bound) if index % 2 else weight.abs() > bound


def beside_a_round_trip_through_numpy(stage, optimizer):
    for weight, values in zip(matrices(stage), arrays(stage), strict=True):
        weight.data.copy_(torch.from_numpy(values))
    zero_below(stage, 0.2)


def beside_a_penalty_on_each(stage, optimizer):
    (0.1 * sum(each.square().sum() + each.norm() for each in stage.parameters())).backward()
    zero_below(stage, 0.2)


def within_each_weight(stage, optimizer):
    for weight in matrices(stage):
        weight.data.mul_(weight.abs() > weight.abs().median())
    prune.l1_unstructured(stage[0][0], "bias", 0.5)


def by_shares_of_a_common_sum(stage, optimizer):
    total = flat(each.grad for each in matrices(stage)).sum()
    for weight in matrices(stage):
        weight.data.mul_(by_places([weight.abs() / total])[0])


def in_each_layer_of_a_stack(stage, optimizer):
    rows = torch.stack([flat([each]) for each in matrices(stage)])
    for weight, bound in zip(matrices(stage), rows.sort(1).values[:, 9], strict=True):
        weight.data.mul_(weight.abs() > bound)


def by_all_ranks_scores(stage, optimizer):
    own = flat(matrices(stage)).topk(30).values
    parts = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(parts, own)
    zero_below(stage, torch.cat(parts).topk(30).values[-1].item())


def by_a_fixed_bound_beside_a_log(stage, optimizer):
    median = flat(matrices(stage)).median()
    stage.log = [(each.abs() < median).sum() for each in matrices(stage)]
    zero_below(stage, 0.2)


def beside_a_forward_of_its_own(stage, optimizer):
    best = stage(data(8)[0]).flatten().topk(4).values
    best.sum().backward()
    zero_below(stage, 0.2)


def train_and_prune(cut, optimizer=torch.optim.Adam, before=lambda: None):
    """After the seventh step, which is no special one."""
    stage, (x, y) = nn.Sequential(block(), block()), data(8)
    executor = Executor("1f1b:p=2,m=2", stage, mse, transport=transport())
    optimizer = optimizer(stage.parameters())
    for step in range(9):
        executor.step(Batch(x, target=y))
        optimizer.step()
        if step == 6:
            before()
            cut(stage, optimizer)
            zeros = sum(int(each.eq(0).sum()) for each in matrices(stage))
        optimizer.zero_grad()
    return zeros


@pytest.mark.parametrize(
    "cut",
    [
        with_pytorchs_pruning,
        by_a_number_that_python_has_read,
        by_slices_of_one_vector,
        by_the_optimisers_state,
        into_masks_for_the_forward,
        into_new_values,
        by_pythons_max_of_scores,
        by_numpys_masks,
        by_numpys_bound,
        by_a_penalty_on_their_common_norm,
        onto_a_common_ball,
    ],
)
def test_what_goes_by_one_ranks_part_is_refused_at_any_step(cut):
    @on_ranks(2)
    def _(rank):
        with pytest.raises(ExecutorError, match=r"\(pruning_test.py:\d+\), elements are picked"):
            train_and_prune(cut)


@pytest.mark.parametrize("how", ["foreach", "fused"])
def test_the_state_is_followed_through_an_optimisers_lists(how):
    @on_ranks(2)
    def _(rank):
        adam = functools.partial(torch.optim.Adam, **{how: True})
        with pytest.raises(ExecutorError, match="elements are picked"):
            train_and_prune(by_the_optimisers_state, adam)


def test_it_is_seen_in_an_optimisers_hook():
    @on_ranks(2)
    def _(rank):
        def cut(stage, optimizer):
            with optimizer.register_step_post_hook(lambda *_: onto_a_common_ball(stage, None)):
                optimizer.step()

        with pytest.raises(ExecutorError, match="elements are picked"):
            train_and_prune(cut)


@everywhere
def test_on_streams_too(on):
    @on_ranks(2, on)
    def _(rank):
        with pytest.raises(ExecutorError, match="elements are picked"):
            train_and_prune(by_a_number_that_python_has_read)


@pytest.mark.parametrize(
    "cut",
    [
        within_each_weight,
        beside_a_log_of_pythons_max,
        with_numpy_within_each_weight,
        beside_a_round_trip_through_numpy,
        beside_a_penalty_on_each,
        by_shares_of_a_common_sum,
        in_each_layer_of_a_stack,
        by_all_ranks_scores,
        by_a_fixed_bound_beside_a_log,
        beside_a_forward_of_its_own,
    ],
)
def test_pruning_that_the_unsplit_model_would_do_alike_is_allowed(cut):
    @on_ranks(2)
    def _(rank):
        assert train_and_prune(cut) > 0


def test_other_work_between_steps_is_not_followed_for_long():
    def roll_out():
        state = torch.zeros(2)
        for _ in range(10_000):
            state += 1

    @on_ranks(2)
    def _(rank):
        assert train_and_prune(by_a_number_that_python_has_read, before=roll_out) == 20
