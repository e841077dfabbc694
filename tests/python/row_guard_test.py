"""Layers whose rows act on each other are refused, and those that only seem to are not."""

import copy
import itertools

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError, Stage, add_loss
from ranks import (
    WIDTH,
    assert_same_gradients,
    chain,
    data,
    device,
    everywhere,
    linear,
    mse,
    on_ranks,
    twins,
    untried,
)
from torch import nn
from torch.nn import functional
from trainers import each_way

TIME, EXPERTS = 4, 3


class Layer(nn.Module):
    """Takes and gives [rows, TIME, WIDTH]."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.inner, self.gate = linear(), linear(outputs=EXPERTS)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH, device=device()))
        self.rnn = nn.GRU(WIDTH, WIDTH, device=device())
        self.attention = nn.MultiheadAttention(WIDTH, 2, device=device())
        self.register_buffer("state", torch.zeros(WIDTH, device=device()))
        self.words = torch.randn(WIDTH, WIDTH, device=device())
        self.kept = None

    def forward(self, x):
        return self.function(self, self.inner(x))


def route(self, x):
    tokens = x.reshape(-1, WIDTH)
    return tokens, *self.gate(tokens).softmax(-1).max(-1)


def experts_in_a_loop(self, x, most=None):
    tokens, weights, chosen = route(self, x)
    result = torch.zeros_like(tokens)
    for expert in range(EXPERTS):
        if (chosen == expert).sum() > 0:
            (own,) = torch.where(chosen == expert)
            own = own[:most]
            result.index_add_(0, own, tokens[own] @ self.experts[expert] * weights[own, None])
    return result.view_as(x)


def experts_on_sorted_tokens(self, x):
    tokens, weights, chosen = route(self, x)
    experts, order = chosen.sort()
    parts = tokens[order].split(experts.bincount(minlength=EXPERTS).tolist())
    result = torch.cat([part @ weight for part, weight in zip(parts, self.experts, strict=True)])
    return (result[order.argsort()] * weights[:, None]).view_as(x)


def experts_with_slots(self, x, capacity=None):
    tokens, weights, chosen = route(self, x)
    slot = functional.one_hot(chosen, EXPERTS).cumsum(0).gather(1, chosen[:, None])[:, 0] - 1
    if capacity is not None:
        weights = weights * (slot < capacity)
    slots = tokens.new_zeros(EXPERTS, len(tokens), WIDTH).index_put((chosen, slot), tokens)
    return (slots.bmm(self.experts)[chosen, slot] * weights[:, None]).view_as(x)


def experts_that_choose(self, x):
    tokens = x.reshape(-1, WIDTH)
    own = self.gate(tokens).T.topk(2).indices.flatten()
    return tokens.index_add(0, own, tokens[own].tanh()).view_as(x)


def every_expert(self, x):
    copies = x.reshape(-1, WIDTH).repeat(EXPERTS, 1).view(EXPERTS, -1, WIDTH)
    return x + copies.bmm(self.experts).view(EXPERTS, len(x), -1, WIDTH).sum(0)


def heads(self, x):
    each = x.view(len(x), TIME, 2, -1).transpose(1, 2).reshape(2 * len(x), TIME, -1)
    mixed = each.bmm(each.mT).softmax(-1).bmm(each)
    return mixed.view(len(x), 2, TIME, -1).permute(0, 2, 1, 3).flatten(2)


def balanced(self, x):
    scores = self.gate(x).softmax(-1).flatten(0, 1)
    add_loss(0 * (scores.mean(0) * (scores > 0.3).double().mean(0)).sum(), "mean")
    return x


def logged(self, x):
    self.state.lerp_(x.detach().mean((0, 1)), 0.1)
    self.kept = x.std().item()
    return 0.5 * x


def through_scratch(self, x):
    self.kept = x.new_empty(x.shape) if self.kept is None else self.kept.resize_as_(x)
    return x + self.kept.copy_(x.detach())


def normal(x, dims):
    return (x - x.mean(dims, keepdim=True)) / (1 + x.var(dims, correction=0, keepdim=True))


def turned(function):
    return lambda self, x: function(self, x.transpose(0, 1)).transpose(0, 1)


def attend(self, x, weights=False):
    return self.attention(x, x, x, need_weights=weights)[0]


# The watch still knows where the rows are after each of these.
APART = {
    "statistics of a row": lambda self, x: normal(x, (1, 2)).cumsum(1).flip(-1).roll(1, 1),
    "windows": lambda self, x: x.view(-1, 2, WIDTH).softmax(1).view_as(x),
    "heads": heads,
    "attention with time first": turned(lambda self, x: x + attend(self, x)),
    "recurrence with time first": turned(lambda self, x: self.rnn(x)[0]),
    "einsum": lambda self, x: torch.einsum("...th,...sh,...sd->...td", x, x, x).tanh(),
    "stacked": lambda self, x: torch.stack([x, x.tanh()]).prod(0),
    "halves": lambda self, x: torch.cat(x.chunk(2, -1)[::-1], -1),
    "the last token": lambda self, x: x * x[torch.arange(len(x)), x[..., 0].argmax(1)][:, None],
    "masked": lambda self, x: x.masked_scatter(x > 0, x[x > 0].tanh()),
    "a loop over rows": lambda self, x: x + torch.stack([row.softmax(0) for row in x]),
    "rows put together again": lambda self, x: torch.cat([row[None].tanh() for row in x]),
    "one step with time first": lambda self, x: (
        x * self.rnn(x[:, 0].reshape(1, len(x), -1))[0].transpose(0, 1)
    ),
    "rows in their own order": lambda self, x: x * x[torch.arange(len(x))],
    "a guard": lambda self, x: x.clamp(max=torch.where(x.isinf().any(), 1.0, 9.0)),
    "pooling": lambda self, x: functional.avg_pool1d(x.mT, 3, 1, 1).mT,
    "experts in a loop": lambda self, x: x + experts_in_a_loop(self, x),
    "experts on sorted tokens": lambda self, x: x + experts_on_sorted_tokens(self, x),
    "experts with slots": lambda self, x: x + experts_with_slots(self, x),
    "every expert": every_expert,
    "a balance loss": balanced,
    "a log": logged,
    "words of a bounded norm": lambda self, x: (
        x + functional.embedding(x.argmax(-1), self.words, max_norm=1.0)
    ),
    "a scratch buffer": through_scratch,
}


def starting_from_data(self, x):
    if self.kept is None:
        self.kept = self.gate.bias.data.copy_(x.data.permute(2, 0, 1).flatten(1).mean(1)[:EXPERTS])
    return x * self.gate.bias.sum()


def with_memory(self, x):
    earlier, self.kept = self.kept, x.detach()
    return x if earlier is None else x + earlier


def running_mean(self, x):
    result = x - self.state
    self.state.lerp_(x.detach().mean((0, 1)), 0.1)
    return result


# With what the refusal says.
COUPLED = {
    "a mean": (lambda self, x: normal(x, 0), "mean in normal"),
    "one scale": (lambda self, x: x / x.detach().abs().amax(), "amax"),
    "one scale on the host": (lambda self, x: x / x.abs().max().item(), "the host has read"),
    "a softmax": (lambda self, x: x * x.softmax(-3), "softmax"),
    "a quantile": (lambda self, x: x * (x > x.quantile(0.5)), "quantile"),
    "a norm of all": (lambda self, x: functional.layer_norm(x, x.shape), "layer_norm"),
    "a covariance": (lambda self, x: x @ (x.flatten(0, 1).T @ x.flatten(0, 1)), "matmul"),
    "einsum": (lambda self, x: x @ torch.einsum("bth,btd->hd", x, x), "einsum"),
    "pairs": (lambda self, x: x * (x[:, None] * x[None]).tanh().sum(0), "(mul|sum) in"),
    "a mean of the rows' means": (
        lambda self, x: x - torch.stack([row.mean(0) for row in x]).mean(0),
        "mean in",
    ),
    "features picked by their means": (lambda self, x: x[..., x.mean((0, 1)).argsort()], "mean in"),
    "mixup": (lambda self, x: x + x[torch.randperm(len(x))], "at random"),
    "attention": (attend, "MultiheadAttention.forward .* batch_first=False"),
    "attention's weights": (lambda self, x: attend(self, x, True), "MultiheadAttention.forward"),
    "recurrence": (lambda self, x: self.rnn(x)[0], "GRU.forward .* batch_first=False"),
    "a capacity": (lambda self, x: experts_with_slots(self, x, 2), "cumsum in experts_with_slots"),
    "a list cut short": (lambda self, x: x + experts_in_a_loop(self, x, 1), "only some of a list"),
    "experts that choose": (experts_that_choose, "topk"),
    "a start from data": (starting_from_data, "mean in starting_from_data"),
    "memory": (with_memory, "an earlier microbatch has left"),
    "a running mean": (running_mean, "an earlier microbatch has left"),
}


def step(parts, rows, **options):
    x, y = data(rows, TIME)
    with Executor("interleaved:p=1,v=2,m=3", parts, mse, **options) as executor:
        executor.step(Batch(x, target=y))
    return x, y


@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart_get_the_whole_batchs_gradients(name):
    @on_ranks(1)
    def _(rank):
        for rows in 3, 4, 3 * TIME:
            parts, reference = twins(2, lambda: Layer(APART[name]))
            x, y = step(parts, rows)
            if name == "a balance loss":
                reference[0].function = reference[1].function = lambda self, x: x
            mse(chain(reference, x), y).backward()
            assert_same_gradients([p.inner for p in parts], [p.inner for p in reference], [0, 1])


@pytest.mark.parametrize("name", COUPLED)
def test_rows_that_act_on_each_other_are_refused_after_any_layer(name):
    function, message = COUPLED[name]

    @on_ranks(1)
    def _(rank):
        for (before, first), rows in itertools.product(APART.items(), (3, 9)):
            with pytest.raises(ExecutorError, match=f"stage 1.*act on each other.*{message}"):
                step([untried(Layer(first)), untried(Layer(function))], rows)
                pytest.fail(f"{rows} rows have passed after {before}")

        parts, reference = twins(2, lambda: Layer(function))
        x, y = step(parts, 6, check_rows=False, reduction="mean")
        if name != "mixup":
            for piece, target in zip(x.chunk(3), y.chunk(3), strict=True):
                (mse(chain(reference, piece), target) / 3).backward()
            assert_same_gradients([p.inner for p in parts], [p.inner for p in reference], [0, 1])


# One row alone shows these only to a trial.
REORDERED = {
    "the first row": (lambda self, x: x - x[0], "one beside another"),
    "two rows": (lambda self, x: x * (x[0] - x[1]), "one beside another"),
    "reversed": (lambda self, x: x * x[torch.arange(len(x)).flip(0)], "in another order"),
    "swapped halves": (lambda self, x: x @ torch.cat(x.chunk(2)[::-1]).mT @ x, "in another order"),
}


@pytest.mark.parametrize("name", REORDERED)
def test_rows_that_meet_others_are_refused(name):
    function, message = REORDERED[name]

    @on_ranks(1)
    def _(rank):
        with pytest.raises(ExecutorError, match=message):
            step([Layer(heads), untried(Layer(function))], 6)
        if name != "two rows":
            with pytest.raises(ExecutorError, match=message):
                step([Layer(heads), Layer(function)], 3)


def through_packing(x, lengths):
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(packed, True)[0]


def is_padding(x, lengths):
    return (torch.arange(x.size(1)) >= lengths[:, None])[..., None]


def masked_through_data(x, lengths):
    (scores := x.clone()).data.masked_fill_(is_padding(x, lengths), -torch.inf)
    return (x * scores.softmax(1)).sum(1)


# With whether the padding shows in the result.
POOLED = {
    "a maximum": (lambda x, lengths: x.amax(1), True),
    "the last step": (lambda x, lengths: x[:, -1], True),
    "a mean": (lambda x, lengths: x.mean(1), True),
    "a masked mean": (lambda x, lengths: (x * ~is_padding(x, lengths)).mean(1), True),
    "a pool": (lambda x, lengths: functional.max_pool1d(x.mT, x.size(1))[..., 0], True),
    "a group norm": (lambda x, lengths: functional.group_norm(x.mT, 2)[..., 0], True),
    "a recurrence from both ends": (
        lambda x, lengths: nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)(x)[0][
            :, 0
        ],
        True,
    ),
    "an added mask": (
        lambda x, lengths: (x * (x + -1e9 * is_padding(x, lengths).expand_as(x)).softmax(1)).sum(1),
        False,
    ),
    "a mask through data": (masked_through_data, False),
    "a masked maximum": (
        lambda x, lengths: x.masked_fill(is_padding(x, lengths), -9).amax(1),
        False,
    ),
    "a masked sum": (lambda x, lengths: (x * ~is_padding(x, lengths)).sum(1), False),
}


@pytest.mark.parametrize("name", POOLED)
@pytest.mark.parametrize("trim", [through_packing, lambda x, lengths: x[:, : lengths.max()]])
def test_padding_up_to_the_longest_row_is_refused_where_it_shows(name, trim):
    pool, shows = POOLED[name]

    @on_ranks(1)
    def _(rank):
        for lengths in torch.tensor([2, 3, 4]), torch.tensor([1, 2, 3, 1, 4, 2]):
            (ours,), (reference,) = twins(1, linear)
            stages = [lambda x, lengths, ours=ours: trim(ours(x), lengths), pool]
            executor = Executor("interleaved:p=1,v=2,m=3", stages, mse, shapes="dynamic")
            x, y = data(len(lengths), TIME)
            batch = Batch(x, target=y[:, 0], lengths=lengths)
            if shows:
                with pytest.raises(ExecutorError, match="takes in padding"):
                    executor.step(batch)
            else:
                executor.step(batch)
                mse(pool(trim(reference(x), lengths), lengths), y[:, 0]).backward()
                assert_same_gradients([ours], [reference], [0])


class Turned(nn.Linear):
    """Hands on the rows as the second dimension."""

    def forward(self, x):
        return super().forward(x).transpose(0, 1)


@everywhere
@pytest.mark.parametrize("shapes", ["static", "dynamic"])
def test_the_next_rank_is_told_where_the_rows_are(on, shapes):
    @each_way(on=on)
    def _(way):
        def make(dim):
            parts = [linear(Turned), *(linear() for _ in range(way.size - 2)), linear(Turned)]
            parts[1].register_forward_pre_hook(lambda _, args: normal(args[0], dim))
            return parts

        x, y = data(4 * TIME, TIME)
        reference = copy.deepcopy(parts := make(0))
        mse(chain(reference, x), y).backward()
        way.start_on_whole_batch(parts, shapes=shapes).step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)
        if on == "cpu":
            with way.refuses("stage 1.*mean in normal"):
                way.start_on_whole_batch(make(1), shapes=shapes).step(x, target=y)


@pytest.mark.parametrize("training", [True, False])
def test_a_mean_over_microbatches_allows_it(training):
    @each_way(interfaces=["executor"])
    def _(way):
        parts = twins(way.size, lambda: Layer(COUPLED["a mean"][0]))[0]
        x, y = data(8, TIME)
        # Only the last stage's rank need know the reduction.
        trainer = way.start(parts, reduction="microbatch_mean" if way.has_last else None)
        trainer.step(x, target=y, training=training)
        if way.has_last:
            losses = map(mse, (chain(parts, each) for each in x.chunk(4)), y.chunk(4))
            torch.testing.assert_close(trainer.loss, sum(losses) / 4)
        with way.refuses("`check_rows`"):
            stages = [Stage(part, recompute=True) for part in parts]
            way.start(stages, reduction="mean").step(x, target=y, training=training)


def test_a_stage_that_gives_only_its_loss_is_watched_too():
    @on_ranks(1)
    def _(rank):
        def start(function):
            layer, head = Layer(function), linear()
            return Executor(
                "gpipe:p=1,m=2",
                lambda x, y, weights: (mse(head(layer(x)), y) * weights / weights.sum()).sum(),
                lambda loss, _: loss,
                reduction="mean",
            )

        x, y = data(4, TIME)
        batch = Batch(x, y=y, weights=torch.rand(4))
        assert start(heads).step(batch).loss > 0
        with pytest.raises(ExecutorError, match="mean in normal"):
            start(COUPLED["a mean"][0]).step(batch)


@pytest.mark.parametrize("later", [COUPLED["one scale"][0], running_mean])
def test_a_layer_that_is_turned_on_later_is_refused(later):
    @each_way(interfaces=["executor"])
    def _(way):
        # The running mean makes as many nodes as before, and the scale writes to no buffer.
        parts = twins(
            way.size, lambda: Layer(lambda self, x: x - self.state if later is running_mean else x)
        )[0]
        trainer, (x, y) = way.start(parts), data(8, TIME)
        for _ in range(3):
            trainer.step(x, target=y)
        parts[-1].function = later
        with pytest.raises(ExecutorError, match="act on each other"):
            trainer.step(x, target=y)


def test_an_operator_that_is_new_is_watched_though_it_makes_no_node():
    @on_ranks(1)
    def _(rank):
        part, (x, y) = Layer(lambda self, x: x / self.words[0, 0]), data(4, TIME)
        executor = Executor("gpipe:p=1,m=2", untried(part), mse)
        for _ in range(3):
            executor.step(Batch(x, target=y))
        part.function = lambda self, x: x / x.detach().amax()
        with pytest.raises(ExecutorError, match="amax"):
            executor.step(Batch(x, target=y))


@pytest.mark.parametrize("on_the_host", [False, True])
def test_a_buffer_may_count_calls_unless_the_outputs_go_by_it(on_the_host):
    def counting(use):
        def function(self, x):
            self.calls += 1
            return use(self.norm(x), float(self.calls) if on_the_host else self.calls)

        layer = Layer(function)
        layer.norm = nn.BatchNorm1d(TIME, momentum=None)
        layer.register_buffer("calls", torch.zeros(()))
        return [layer, linear()]

    @on_ranks(1)
    def _(rank):
        step(parts := counting(lambda x, calls: x), 6)
        assert parts[0].calls == parts[0].norm.num_batches_tracked == 3
        first, second = counting(lambda x, calls: x * (1 - 1e-9 * calls))
        with pytest.raises(ExecutorError, match="counts its calls"):
            step([untried(first), second], 6)


def test_a_loop_that_ends_when_all_rows_are_done_is_refused():
    def doubling(x):
        while not (x.norm(dim=-1) > 8).all():
            x = 2 * x
        return x

    @on_ranks(1)
    def _(rank):
        (x, y), scale = data(2), nn.Parameter(torch.ones(()))
        executor = Executor("gpipe:p=1,m=2", untried(lambda x: doubling(scale * x)), mse)
        with pytest.raises(ExecutorError, match=r"all in .*doubling.* passes 8"):
            executor.step(Batch(x * torch.tensor([[1.0], [100]]), target=y))


@pytest.mark.parametrize(
    "is_done", [lambda x: torch.allclose(x, x / 2, atol=1), lambda x: (x.abs() < 1).all()]
)
def test_so_is_a_solver_that_keeps_no_graph(is_done):
    def solving(x):
        with torch.no_grad():
            root = x.clone()
            while not is_done(root):
                root = root / 2
        return x * root

    @on_ranks(1)
    def _(rank):
        (x, y), scale = data(2), nn.Parameter(torch.ones(()))
        executor = Executor("gpipe:p=1,m=2", untried(lambda x: solving(scale * x)), mse)
        with pytest.raises(ExecutorError, match=r"all(close)? in .* passes 1"):
            executor.step(Batch(x * torch.tensor([[1.0], [100]]), target=y))


def test_a_last_stage_may_multiply_weights_with_each_other():
    def orthogonal():
        layer = nn.utils.parametrizations.orthogonal(linear())
        return nn.Sequential(linear(), nn.Tanh(), layer)

    @on_ranks(1)
    def _(rank):
        parts, reference = twins(2, orthogonal)
        x, y = step(parts, 6)
        mse(chain(reference, x), y).backward()
        assert_same_gradients(parts, reference, [0, 1])


def test_a_mask_that_was_split_because_it_is_as_long_as_the_batch_is_refused():
    @on_ranks(1)
    def _(rank):
        part, (x, y) = linear(), data(TIME, TIME)
        attention = functional.scaled_dot_product_attention
        executor = Executor("gpipe:p=1,m=4", lambda x, mask: attention(part(x), x, x, mask), mse)
        with pytest.raises(ExecutorError, match=r"pipeloom\.Whole"):
            executor.step(Batch(x, target=y, mask=torch.ones(TIME, TIME).tril().bool()))


def test_a_branch_by_the_longest_row_is_refused_once_microbatches_differ():
    class Stretching(nn.Linear):
        def forward(self, x, positions):
            return super().forward(x) * (0.5 if positions.max() + 1 > TIME else 2.0)

    @each_way(interfaces=["executor"])
    def _(way):
        parts, reference = twins(way.size, lambda: linear(Stretching))
        trainer, (x, y) = way.start(parts), data(8, TIME)
        for first in 0, 0, 1:
            positions = first + torch.arange(TIME).repeat(8, 1)
            trainer.step(x, target=y, positions=positions)
            mse(chain(reference, x, positions=positions), y).backward()
        assert_same_gradients(parts, reference, way.mine)
        positions[-2:] = 0
        with pytest.raises(ExecutorError, match=r"max in .*Stretching.* passes 4"):
            trainer.step(x, target=y, positions=positions)


def test_a_place_that_the_host_picks_by_a_statistic_is_refused():
    @on_ranks(1)
    def _(rank):
        part, (x, y) = linear(), data(4)
        x[:2, 0] = x[2:, 1] = 100
        executor = Executor(
            "gpipe:p=1,m=2", untried(lambda x: part(x.roll(int(x.mean(0).argmax()), 1))), mse
        )
        with pytest.raises(ExecutorError, match=r"mean in .* the host has read"):
            executor.step(Batch(x, target=y))


def test_a_branch_by_the_range_of_values_is_refused_unless_it_only_logs():
    @on_ranks(1)
    def _(rank):
        part, seen = linear(), []
        x, y = data(4)
        x[0] *= 1000

        def step(first):
            Executor("gpipe:p=1,m=2", lambda x: part(first(x)), mse).step(Batch(x, target=y))

        step(lambda x: (x.max() > 50 and seen.append(x.abs().mean())) or x)
        assert len(seen) == 1
        with pytest.raises(ExecutorError, match=r"max in .* passes 50"):
            step(lambda x: x / 255 if x.max() > 50 else x)


def test_a_branch_by_any_value_is_refused_unless_it_treats_only_those_that_pass():
    def picking(x):
        large = x > 50
        return torch.where(large, x / 255, x) if large.any() else x

    @on_ranks(1)
    def _(rank):
        x, y = data(4)
        x[0] = 1000

        def check(guard):
            parts, reference = twins(2, linear)
            executor = Executor("gpipe:p=1,m=2", lambda x: parts[1](guard(parts[0](x))), mse)
            executor.step(Batch(x, target=y))
            mse(reference[1](guard(reference[0](x))), y).backward()
            assert_same_gradients(parts, reference, [0, 1])

        check(picking)
        check(lambda x: x.clamp(-50, 50) if (x.abs() > 50).any() else x)
        with pytest.raises(ExecutorError, match=r"any in .* passes 50"):
            check(lambda x: x.clamp(-1, 1) if (x.abs() > 50).any() else x)


def test_a_frozen_weight_may_have_something_merged_into_it_once():
    @on_ranks(1)
    def _(rank):
        part, (x, y) = linear(), data(4)
        part.bias.requires_grad_(False).zero_()

        def merge(module, args):
            module.bias.add_(1)
            handle.remove()

        handle = part.register_forward_pre_hook(merge)
        loss = Executor("gpipe:p=1,m=2", part, mse).step(Batch(x, target=y)).loss
        torch.testing.assert_close(loss, mse(x @ part.weight.T + 1, y))


def test_a_table_that_was_split_because_it_is_as_long_as_the_batch_is_refused():
    @on_ranks(1)
    def _(rank):
        table = nn.Embedding(TIME, WIDTH)
        executor = Executor("gpipe:p=1,m=4", lambda x, positions: x + table(positions), mse)
        x, y = data(TIME, TIME)
        with pytest.raises(ExecutorError, match=r"pipeloom\.Whole"):
            executor.step(Batch(x, target=y, positions=torch.arange(TIME)))


def test_microbatches_that_the_trainer_has_made_may_have_time_first():
    @on_ranks(1)
    def _(rank):
        (part,), (reference,) = twins(1, lambda: Layer(attend))
        x, y = data(TIME, 6)
        pairs = zip(x.chunk(3, 1), y.chunk(3, 1), strict=True)
        Executor("gpipe:p=1,m=3", part, mse).step([Batch(a, target=b) for a, b in pairs])
        mse(reference(x), y).backward()
        assert_same_gradients([part], [reference], [0])
