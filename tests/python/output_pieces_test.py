"""An output layer in pieces, against the model left whole."""

import copy

import pytest
import torch
from pipeloom import Batch, ExecutorError, Pipeline
from ranks import assert_close_gradients, on_ranks
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from whole_models import FAMILIES, QUICK, check_family

WORDS = 37


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3 with lora", "mixtral", "bert", "t5"])
def test_a_family_trains_as_it_does_whole(name):
    @on_ranks(3)
    def _(rank):
        make_model, batch_of = FAMILIES[name]
        check_family(make_model(), batch_of, name == "mixtral", output_pieces=5)


def test_an_example_of_one_token_shows_the_shift_and_one_of_no_labels_is_refused():
    @on_ranks(2)
    def _(rank):
        make_model, batch_of = FAMILIES["llama"]
        model, batch, ones = make_model(), batch_of(9), torch.ones(6, 9, dtype=torch.long)
        wanted = model(**batch).loss.item()
        with pytest.raises(ExecutorError, match="ignores all its labels"):
            Pipeline(model, batch | {"labels": -100 * ones}, output_pieces=3, **QUICK)
        ours = Pipeline(model, dict.fromkeys(batch, ones), output_pieces=3, **QUICK)
        assert ours.step(batch).loss.item() == pytest.approx(wanted, rel=1e-5)


def test_a_models_own_loss_may_have_two_divisors():
    class Penalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = small_model()

        def forward(self, words, labels):
            hidden = self.layers[:-1](words)
            return entropy()(self.layers[-1](hidden), labels) + hidden.square().mean()

    @on_ranks(2)
    def _(rank):
        batch = small_batch()
        batch = {"words": batch.args[0], "labels": batch.target}
        reference = copy.deepcopy(model := Penalised())
        reference(**batch).backward()
        (pipeline := Pipeline(model, batch, output_pieces=3, **QUICK)).step(batch)
        assert_close_gradients(pipeline, reference)


def small_model(tied=False):
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(WORDS, 8, padding_idx=20), *blocks, nn.Linear(8, WORDS))
    if tied:
        model[-1].weight = model[0].weight
    return model


def small_batch(ignored=-100):
    words, labels = torch.randint(WORDS, (2, 6, 5))
    return Batch(words, target=labels.masked_fill(torch.rand(6, 5) < 0.3, ignored))


def entropy(**options):
    return lambda logits, y: functional.cross_entropy(logits.flatten(0, 1), y.flatten(), **options)


# A piece on each rank, and two on the last.
SPREAD = {"schedule": "zb-h1", "split": [(0, 4), (4, 5), (5, 7)], "output_pieces": 4}


@pytest.mark.parametrize("tied", [False, True])
def test_any_reduction_and_ignored_label(tied):
    def unreduced(logits, labels):
        return functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none").mean()

    @on_ranks(3)
    def _(rank):
        for loss_fn, ignored in (
            (entropy(), -100),
            (entropy(reduction="sum"), -100),
            (entropy(ignore_index=0), 0),
            (entropy(ignore_index=11), 11),
            (unreduced, -100),
        ):
            model, batch = small_model(tied), small_batch(ignored)
            reference = copy.deepcopy(model)
            with Pipeline(model, small_batch(ignored), loss_fn=loss_fn, **QUICK | SPREAD) as ours:
                wanted = loss_fn(reference(*batch.args), batch.target)
                wanted.backward()
                assert_close(ours.step(batch).loss, wanted)
                assert_close_gradients(ours, reference)


class Widths(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and not each.is_meta:
                self.seen.update(each.shape)
        return result


def test_no_rank_ever_holds_all_logits():
    @on_ranks(3)
    def _(rank):
        ours = Pipeline(small_model(tied=True), small_batch(), loss_fn=entropy(), **QUICK | SPREAD)
        with Widths() as widths:
            ours.step(small_batch())
            ours.evaluate(small_batch())
        assert widths.seen & {9, 10}
        assert WORDS not in widths.seen


def test_bfloat16_is_as_near_as_the_whole_model():
    @on_ranks(3)
    def _(rank):
        model, batch = small_model(), small_batch()
        reference = copy.deepcopy(model.bfloat16()).double()
        wanted = entropy()(reference(*batch.args), batch.target)
        wanted.backward()
        ours = Pipeline(model, batch, loss_fn=entropy(), **QUICK | SPREAD)
        assert ours.step(batch).loss.item() == pytest.approx(wanted.item(), rel=2e-3)
        assert_close_gradients(ours, reference, rtol=0.03, atol=2e-3, check_dtype=False)


def test_checkpoints_and_exports_hold_the_whole_matrix(tmp_path):
    @on_ranks(2)
    def _(rank):
        make_model, batch_of = FAMILIES["gpt2"]
        model, batch, losses = make_model().eval(), batch_of(9), {}
        for folder, counts in ("whole", (1, 1, 1, 1)), ("mixed", (1, 5, 3, 1)):
            for count in counts:
                ours = Pipeline(copy.deepcopy(model), batch, output_pieces=count, **QUICK)
                optimizer = torch.optim.AdamW(ours.parameters(), lr=0.01)
                ours.load(tmp_path / folder, optimizer, missing_ok=True)
                losses.setdefault(folder, []).append(ours.step(batch, max_grad_norm=1).loss.item())
                optimizer.step()
                ours.save(tmp_path / folder, optimizer)
                ours.save_pretrained(tmp_path / f"export-{count}")
        assert losses["mixed"] == pytest.approx(losses["whole"], rel=1e-5)
        exported = type(model).from_pretrained(tmp_path / "export-3")
        assert exported(**batch).loss.item() == pytest.approx(losses["whole"][3], rel=1e-5)
        opened = Pipeline(tmp_path / "export-3", batch, output_pieces=4, **QUICK)
        assert opened.evaluate(batch).loss.item() == pytest.approx(losses["whole"][3], rel=1e-5)


def test_what_needs_all_logits_is_refused_and_the_model_is_left_whole():
    @on_ranks(2)
    def _(rank):
        model, batch = small_model(tied=True), small_batch()
        before = model(*batch.args)
        for loss_fn, cause in (
            (entropy(label_smoothing=0.1), "label_smoothing"),
            (entropy(weight=torch.rand(WORDS)), "with weight"),
            (lambda logits, labels: entropy()(logits / 2, labels), "a product"),
            (lambda logits, labels: logits.logsumexp(-1).mean(), "logsumexp"),
            (lambda logits, labels: entropy()(logits, labels.flip(1)), "its labels are no tensor"),
        ):
            with pytest.raises(ExecutorError, match=f"cannot run in pieces: .*{cause}"):
                Pipeline(model, batch, loss_fn=loss_fn, output_pieces=3, **QUICK)
            assert torch.equal(model(*batch.args), before)
        with pytest.raises(ExecutorError, match="37 words cannot be cut into 38 pieces"):
            Pipeline(model, batch, loss_fn=entropy(), output_pieces=38, **QUICK)
