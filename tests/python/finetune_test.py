"""examples/finetune_hf.py, on tiny random models."""

import contextlib
import io
import re
import resource
import runpy

import pytest
import torch
from ranks import on_ranks

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["a", "b", "c", "d", "e", "f", "g"]


@pytest.fixture(scope="module")
def example(root):
    return runpy.run_path(str(root / "examples" / "finetune_hf.py"))


def save_model(folder, kind, **settings):
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(WORDS),
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=0,
        **settings,
    )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    lines = [" ".join((WORDS * 4)[n % 7 :][:n]) for n in range(20)]
    (folder / "text").write_text("\n".join(lines))
    transformers.AutoTokenizer.from_pretrained(folder)
    return ["--model", str(folder), "--text", str(folder / "text")]


@pytest.mark.parametrize(
    ("kind", "settings", "schedule"),
    [
        ("gpt2", {}, "1f1b"),
        ("gpt2", {}, "zb-v"),
        ("granite", {"intermediate_size": 32, "embedding_multiplier": 12.0}, "zb-h1:p=2,m=2"),
        ("llama", {"intermediate_size": 32, "tie_word_embeddings": True}, "1f1b"),
        ("llama", {"intermediate_size": 32, "tie_word_embeddings": False}, "zb-v"),
    ],
)
def test_losses_match_the_unpipelined_model(example, tmp_path, kind, settings, schedule):
    arguments = save_model(tmp_path, kind, **settings)
    arguments += [
        "--schedule",
        schedule,
        "--check",
        "--lr",
        "0.01",
        "--save",
        str(tmp_path / "out"),
    ]

    @on_ranks(2)
    def _(rank):
        torch.set_default_dtype(torch.float32)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert example["main"](arguments) == 0, printed.getvalue()
        if rank == 0:
            steps = re.findall(r"length (\d+), loss (\S+)", printed.getvalue())
            assert len(steps) == 10 and len({length for length, _ in steps}) > 1
            assert float(steps[-1][1]) < float(steps[0][1]) - 0.3
            load = transformers.AutoModelForCausalLM.from_pretrained
            pairs = zip(
                load(tmp_path).parameters(), load(tmp_path / "out").parameters(), strict=True
            )
            assert not any(torch.equal(before, after) for before, after in pairs)


def test_a_model_survives_a_save_onto_itself_that_fails(example, tmp_path):
    arguments = [*save_model(tmp_path, "gpt2"), "--steps", "1", "--save", str(tmp_path)]
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    @on_ranks(1)
    def _(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            pytest.raises(Exception, match="File too large"),
        ):
            example["main"](arguments)

    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
