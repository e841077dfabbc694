"""Stages that write where microbatches, ranks or a recomputation would not all see it."""

import itertools

import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError, Stage, Whole
from ranks import (
    WIDTH,
    assert_same_gradients,
    chain,
    data,
    everywhere,
    linear,
    mse,
    on_ranks,
    transport,
    twins,
)
from torch import nn
from torch.testing import assert_close
from trainers import each_way


class Taking(nn.Linear):
    write = staticmethod(lambda extra, hidden: None)

    def forward(self, x, extra):
        self.write(extra, hidden := super().forward(x))
        return hidden


class Cache:
    def __init__(self):
        self.layers = [{}]


def double(extra, hidden):
    extra *= 2


WRITES = {
    "a mask": (lambda: torch.ones(8), double, 0, "other ranks would miss"),
    "positions": (lambda: torch.ones(1, 3), double, -1, "other microbatches have too"),
    "a dict": (dict, lambda extra, h: extra.update(h=h), 0, "later stages cannot get it"),
    "a cache": (
        Cache,
        lambda extra, h: extra.layers[0].update(keys=h.detach()),
        -1,
        "other microbatches would find it",
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_keyword_input_is_refused(name):
    make, write, stage, message = WRITES[name]

    @each_way()
    def _(way):
        parts = twins(way.size, lambda: linear(Taking))[0]
        parts[stage].write = write
        x, y = data(8)
        with way.refuses(f"keyword input .extra.*{message}"):
            way.start(parts).step(x, target=y, extra=make())


def test_the_last_stage_may_write_to_its_own_unless_it_is_recomputed():
    @each_way()
    def _(way):
        parts = twins(way.size, lambda: linear(Taking))[0]
        parts[-1].write = double
        x, y = data(8)
        way.start(parts).step(x, target=y, extra=(extra := torch.ones(8)))
        assert extra.tolist() == [1 + way.has_last] * 8
        with way.refuses("a recomputation repeat"):
            stages = [Stage(part, recompute=True) for part in parts]
            way.start(stages).step(x, target=y, extra=extra)


def test_an_embedding_that_scales_by_frequency_is_refused():
    @each_way()
    def _(way):
        parts = twins(way.size)[0]
        parts[0] = nn.Embedding(3, WIDTH, scale_grad_by_freq=True)
        with way.refuses("scale_grad_by_freq"):
            way.start_on_whole_batch(parts).step(torch.randint(3, (8,)), target=data(8)[1])


class Noting(nn.Linear):
    """Keeps the size of its gradients, as delayed scaling does."""

    in_forward_too = False

    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        def note(gradient):
            self.seen += len(gradient)

        if self.in_forward_too:
            self.seen += 1
        (hidden := super().forward(x)).register_hook(note)
        return hidden


def test_a_recomputed_stage_keeps_what_its_backward_writes_to_a_buffer():
    @each_way()
    def _(way):
        parts, reference = twins(way.size, lambda: linear(Noting))
        trainer = way.start([Stage(part, recompute=True) for part in parts])
        for _ in range(2):
            x, y = data(8)
            mse(chain(reference, x), y).backward()
            trainer.step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)
        for index in way.mine:
            assert_close(parts[index].seen, reference[index].seen)
        parts[-1].in_forward_too = True
        with way.refuses("both the forward and the backward write"):
            trainer.step(x, target=y)


def test_a_weights_hook_may_only_be_linear():
    mask = torch.arange(WIDTH) % 2
    linear_ones = [lambda g: 0.5 * g * mask, torch.nan_to_num, lambda g: g.norm().item() and None]
    others = {
        "clamp": lambda g: g.clamp_(-1e9, 1e9),
        "linalg_vector_norm": lambda g: g / g.norm(),
        "randn_like": lambda g: g + torch.randn_like(g),
        "add": lambda g: g + 0.1 * mask,
    }

    @each_way()
    def _(way):
        parts, reference = twins(way.size, linear)
        for part, hook in itertools.product([*parts, *reference], linear_ones):
            part.weight.register_hook(hook)
        x, y = data(8)
        mse(chain(reference, x), y).backward()
        way.start_on_whole_batch(parts).step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)
        for name, hook in others.items():
            way = way.again()
            with parts[-1].bias.register_hook(hook):
                way.start_on_whole_batch(parts, check_rows=False).step(x, target=y)
                with way.refuses(f"'bias' .* through {name}"):
                    way.start_on_whole_batch(parts).step(x, target=y)
        # The guard has left the hooks as they were.
        parts[-1].zero_grad()
        parts[-1].weight.sum().backward()
        assert_close(parts[-1].weight.grad, 0.5 * mask.expand(WIDTH, -1).double())


def test_a_hook_may_bend_the_sum_only_after_the_last_microbatch():
    def clip(weight):
        nn.utils.clip_grad_norm_(weight, 0.01, foreach=True)

    def scale(weight):
        weight.grad.mul_(0.1)

    @each_way(interfaces=["executor"])
    def _(way):
        parts, reference = twins(way.size, linear)
        calls = itertools.count(1)

        def mask_and_clip(weight):
            weight.grad.mul_(torch.arange(WIDTH) % 2)
            if next(calls) % 4 == 0:
                clip(weight)

        x, y = data(8)
        mse(chain(reference, x), y).backward()
        reference[-1].bias.grad[::2] = 0
        clip(reference[-1].bias)
        with parts[-1].bias.register_post_accumulate_grad_hook(mask_and_clip):
            way.start(parts).step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)
        for hook, name in (clip, "_foreach_norm"), (scale, "mul"):
            way = way.again()
            handle = parts[-1].bias.register_post_accumulate_grad_hook(hook)
            with handle, way.refuses(f"'bias' .* through {name}"):
                way.start(parts).step(x, target=y)


@pytest.mark.parametrize(
    "update",
    [
        lambda ours, theirs: ours.lerp_(theirs, 0.1),
        lambda ours, theirs: setattr(ours, "data", 0.9 * ours.data + 0.1 * theirs),
        lambda ours, theirs: ours.data.copy_(0.9 * ours + 0.1 * theirs),
        lambda ours, theirs: torch._foreach_lerp_([ours], [theirs], 0.1),
    ],
)
def test_a_moving_average_of_weights_in_the_forward_is_refused(update):
    @each_way(interfaces=["executor"])
    def _(way):
        parts, (x, y) = twins(way.size, linear)[0], data(8)
        parts[0].average = nn.Parameter(parts[0].weight.detach().clone(), requires_grad=False)

        @parts[0].register_forward_pre_hook
        def _(module, args):
            update(module.average, module.weight.data)

        with way.refuses("adds to the frozen weight"):
            way.start(parts).step(x, target=y)


def test_a_hook_that_averages_may_scale_the_sum_and_not_clip_it():
    @on_ranks(1)
    def _(rank):
        def step(edit):
            def average(weight):
                dist.all_reduce(edit(weight.grad.div_(2)))

            (part := linear()).bias.register_post_accumulate_grad_hook(average)
            x, y = data(4)
            return Executor("gpipe:p=1,m=2", part, mse).step(Batch(x, target=y))

        assert step(lambda gradient: gradient).loss > 0
        with pytest.raises(ExecutorError, match="through clamp"):
            step(lambda gradient: gradient.clamp_(-1, 1))


@pytest.mark.parametrize("call", ["step", "evaluate"])
def test_ranks_whose_inputs_and_targets_both_differ_are_refused(call):
    @on_ranks(3)
    def _(rank):
        x, y = data(8)
        other_x, other_y = x.roll(rank, 0), y.roll(rank, 0)
        parts, reference = twins(3)
        for given in (
            Batch(other_x, target=y),
            Batch(x, target=y.roll(2 - rank, 0)),
            Batch(x * (rank == 0), target=y * (rank == 2)),
            Batch(other_x, target=y if rank == 2 else None),
            Batch(other_x, target=other_y) if rank == 1 else Batch(x, target=y),
        ):
            with Executor("1f1b:p=3,m=4", parts[rank], mse, share_loss=True) as executor:
                assert_close(getattr(executor, call)(given).loss, mse(chain(reference, x), y))

        def run():
            with Executor("1f1b:p=3,m=4", parts[rank], mse) as executor:
                for given in Batch(x, target=y), Batch(other_x, target=other_y):
                    getattr(executor, call)(given)
                for _ in range(3):
                    executor.step(Batch(x, target=y))

        # An earlier rank of an evaluation does not wait to hear of it.
        is_told = call == "step" or rank == 2
        with pytest.raises(
            ExecutorError, match="0 and 2 were given different" if is_told else None
        ):
            run()


@everywhere
def test_batches_that_come_to_differ_are_refused_on_any_device(on):
    @on_ranks(2, on)
    def _(rank):
        x, y = data(8)
        executor = Executor("1f1b:p=2,m=4", twins(2)[0][rank], mse, transport=transport())
        for _ in range(3):
            executor.step(Batch(x, target=y))
        with pytest.raises(ExecutorError, match="0 and 1 were given different"):
            for _ in range(2):
                executor.step(Batch(x.roll(rank, 0), target=y.roll(rank, 0)))
                executor.synchronize()


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("queues", [False, True])
def test_a_loss_may_take_what_an_earlier_stage_has_left_only_for_its_own_microbatch(queues, call):
    @on_ranks(1)
    def _(rank):
        (parts, reference), kept = twins(2), []
        parts[0].register_forward_hook(lambda _, args, output: kept.append(output.detach()))

        def loss(output, target):
            return mse(output, 2 * (kept.pop(0) if queues else kept[-1]))

        x, y = data(8)
        run = getattr(Executor("looped-bfs:p=1,v=2,m=4", parts, loss, reduction="mean"), call)
        if queues:
            wanted = mse(chain(reference, x), 2 * reference[0](x))
            assert_close(run(Batch(x, target=y)).loss, wanted)
            return
        with pytest.raises(ExecutorError, match="stage 0 has left behind for microbatch 3"):
            run(Batch(x, target=y))


@pytest.mark.parametrize("boxes", [(), (1, 4), (8, 4)])
def test_a_list_of_each_rows_tensors_is_refused(boxes):
    x, targets = torch.zeros(4, WIDTH), [{"boxes": torch.zeros(boxes)} for _ in range(4)]
    with pytest.raises(ValueError, match="the target has a list with an entry for each of the 4"):
        Batch(x, target={"images": targets}).split(2)
    assert Batch(x, target=Whole(targets)).split(2)[1].target is targets
    assert [len(each) for each in Batch(x, target=[x] * 4).split(2)[1].target] == [2] * 4


def test_a_target_with_few_labels_is_no_placeholder():
    def loss(output, labels):
        return nn.functional.cross_entropy(output.flatten(0, 1), labels.flatten())

    @on_ranks(2)
    def _(rank):
        torch.manual_seed(rank)
        x, labels = data(8, 4096)[0], torch.full((8, 4096), -100)
        labels[:, 1] = rank
        with pytest.raises(ExecutorError, match="0 and 1 were given different"):
            Executor("1f1b:p=2,m=4", twins(2)[0][rank], loss).step(Batch(x, target=labels))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.uint32, torch.float8_e4m3fn])
def test_a_batch_of_any_type_has_a_print(dtype):
    @on_ranks(2)
    def _(rank):
        parts, (x, y) = twins(2)[0], data(8)
        x = (x > 0).to(dtype)
        executor = Executor(
            "1f1b:p=2,m=4", lambda x: parts[rank](x.double()), mse, share_loss=True, device=x.device
        )
        loss = executor.step(Batch(x, target=y)).loss
        torch.testing.assert_close(loss, mse(parts[1](parts[0](x.double())), y))
