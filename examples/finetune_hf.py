"""Fine-tunes a Hugging Face model of the GPT-2 or Llama kind, split over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/finetune_hf.py --schedule zb-v --check

Embeddings stay tied across ranks. Each batch is padded to its longest line, so shapes change from
step to step, and the loss is the mean over the tokens that are not padding.
"""

import argparse
import copy
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pipeloom
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORED = -100
TOLERANCE = 1e-3


class Skipped(nn.Module):
    """Stands in for another stage's block, so that the rest keep their numbers."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


class NoPositions(nn.Module):
    def forward(self, positions: Tensor) -> Tensor:
        return positions.new_zeros(())


class Part(nn.Module):
    """Stage `index` of `count`. It shares `model`'s weights, and runs the model's own forward."""

    def __init__(self, model: Any, index: int, count: int) -> None:
        super().__init__()
        self.is_first = index == 0
        body = copy.copy(model.base_model)
        body._modules = dict(body._modules)
        gpt2 = hasattr(body, "wte")
        embedding, blocks, norm = (
            ("wte", "h", "ln_f") if gpt2 else ("embed_tokens", "layers", "norm")
        )
        if not all(hasattr(body, name) for name in (embedding, blocks, norm)):
            sys.exit(f"{type(model).__name__} is laid out like neither GPT-2 nor Llama")
        layers = getattr(body, blocks)
        mine = range(len(layers) * index // count, len(layers) * (index + 1) // count)
        setattr(
            body, blocks, nn.ModuleList(b if i in mine else Skipped() for i, b in enumerate(layers))
        )
        if index > 0:
            setattr(body, embedding, None)
            if gpt2:
                body.wpe, body.drop = NoPositions(), nn.Identity()
        if index < count - 1:
            setattr(body, norm, nn.Identity())
        self.body = body
        self.head = model.get_output_embeddings() if index == count - 1 else nn.Identity()

    def forward(self, x: Tensor, attention_mask: Tensor) -> Any:
        inputs = {"input_ids" if self.is_first else "inputs_embeds": x}
        output = self.body(**inputs, attention_mask=attention_mask, use_cache=False)
        return self.head(output.last_hidden_state)


def make_stages(model: Any, schedule: pipeloom.Schedule, rank: int) -> dict[int, pipeloom.Stage]:
    count = schedule.num_stages
    parts = [Part(model, index, count) for index in range(count)]

    # Some models do more around their blocks, such as scaling the logits.
    x = tokens = torch.arange(4).unsqueeze(0)
    with torch.no_grad():
        for part in parts:
            x = part(x, torch.ones_like(tokens))
        if not torch.allclose(x, model(tokens).logits, rtol=1e-4, atol=1e-4):
            sys.exit(f"split into stages, {type(model).__name__} computes something else")

    weight = model.get_input_embeddings().weight
    tied = (
        {"embedding": weight}
        if count > 1 and model.get_output_embeddings().weight is weight
        else {}
    )
    return {
        index: pipeloom.Stage(parts[index], tied=tied if index in (0, count - 1) else {})
        for index in schedule.stages_of(rank)
    }


def make_batches(args: argparse.Namespace) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Tokens, mask and next tokens. Every rank draws the same."""
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    lines = [line.strip() for line in args.text.read_text(encoding="utf-8").splitlines()]
    encoded = tokenizer(lines or [""], truncation=True, max_length=args.max_length + 1).input_ids
    samples = [torch.tensor(ids) for ids in encoded if len(ids) > 1]
    if not samples:
        sys.exit(f"{args.text} has no line of two tokens or more")
    choices = random.Random(args.seed)
    for _ in range(args.steps):
        rows = choices.choices(samples, k=args.batch_size)
        pad = nn.utils.rnn.pad_sequence
        targets = pad([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)
        tokens = pad([row[:-1] for row in rows], batch_first=True)
        yield tokens, (targets != IGNORED).long(), targets


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


def load_model(args: argparse.Namespace) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    return model.eval()


def unpipelined_losses(args: argparse.Namespace, device: torch.device) -> list[float]:
    model = load_model(args).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    losses = []
    for batch in make_batches(args):
        tokens, mask, targets = (tensor.to(device) for tensor in batch)
        loss = summed_loss(model(tokens, attention_mask=mask).logits, targets) / mask.sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def check_folder(folder: Path) -> None:
    """Raises OSError unless the result can be saved there."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    for path in folder, *folder.glob("*.json"), *folder.glob("*.safetensors"):
        if not path.stat().st_mode & 0o222:
            raise PermissionError(f"{path} is read-only")


def collect(model: Any, weights: dict[str, Tensor], device: torch.device) -> None:
    """Fills `model` with each weight of the lowest rank that has it."""
    for name, weight in model.named_parameters():
        owner = torch.tensor(dist.get_rank() if name in weights else 2**30, device=device)
        dist.all_reduce(owner, dist.ReduceOp.MIN)
        if owner < 2**30:
            values = weights.get(name, weight).detach().to(device)
            dist.broadcast(values, int(owner))
            weight.detach().copy_(values)


def save(args: argparse.Namespace, weights: dict[str, Tensor], device: torch.device) -> None:
    """Nothing in the folder changes until all of the result has been written."""
    model = load_model(args)
    collect(model, weights, device)
    if dist.get_rank() > 0:
        return
    with tempfile.TemporaryDirectory(dir=args.save) as draft:
        model.save_pretrained(draft)
        tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
        tokenizer.save_pretrained(draft)
        names = os.listdir(draft)
        for name in names:
            os.replace(Path(draft, name), args.save / name)
        # It would be loaded in place of the new shards.
        if "model.safetensors" not in names:
            (args.save / "model.safetensors").unlink(missing_ok=True)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--schedule", default="1f1b", help="a name, a name with its size, or a file")
    add("--microbatches", type=int, default=4)
    add("--batch-size", type=int, default=8)
    add("--max-length", type=int, default=64, help="longer lines are cut")
    add("--text", type=Path, default=Path(__file__), help="a sample on each line")
    add("--steps", type=int, default=10)
    add("--lr", type=float, default=5e-5)
    add("--max-grad-norm", type=float, default=1.0)
    add("--seed", type=int, default=0)
    add("--save", type=Path, help="a folder for the result")
    add("--check", action="store_true", help="turn dropout off, and compare with the whole model")
    args = parser.parse_args(argv)
    for name in ("microbatches", "batch_size", "max_length", "steps"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if not args.text.is_file():
        parser.error(f"--text: there is no file {args.text}")
    if args.save and os.environ.get("RANK", "0") == "0":
        try:
            check_folder(args.save)
        except OSError as error:
            parser.error(f"--save: {error}")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse_args(argv)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            sys.exit("start this with torchrun, as in: torchrun --standalone --nproc-per-node 2")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    if ":" in args.schedule or Path(args.schedule).exists():
        schedule = pipeloom.load(args.schedule)
    else:
        schedule = pipeloom.generate(args.schedule, dist.get_world_size(), args.microbatches)

    model = load_model(args)
    stages = make_stages(model, schedule, rank)
    modules: Any = [stage.module for stage in stages.values()]
    mine = nn.ModuleList(modules).to(device).train(not args.check)
    owned = set(mine.parameters())
    weights = {name: weight for name, weight in model.named_parameters() if weight in owned}
    del model
    optimizer = torch.optim.AdamW(weights.values(), lr=args.lr)

    losses = []
    with pipeloom.Executor(
        schedule,
        stages,
        summed_loss,
        device=device,
        reduction="per_token",
        shapes="dynamic",
        share_loss=True,
        seed=args.seed,
    ) as executor:
        for step, (tokens, mask, targets) in enumerate(make_batches(args)):
            batch = pipeloom.Batch(
                tokens.to(device), target=targets.to(device), attention_mask=mask.to(device)
            )
            result = executor.step(
                batch, token_count=int(mask.sum()), max_grad_norm=args.max_grad_norm
            )
            optimizer.step()
            optimizer.zero_grad()
            assert result.loss is not None
            losses.append(result.loss.item())
            if rank == 0:
                print(f"step {step}: length {tokens.shape[1]}, loss {losses[-1]:.6f}", flush=True)
    if args.save:
        save(args, weights, device)
    dist.destroy_process_group()

    if not args.check or rank > 0:
        return 0
    wanted = torch.tensor(unpipelined_losses(args, device), dtype=torch.float64)
    difference = (torch.tensor(losses, dtype=torch.float64) - wanted).abs().max().item()
    print(f"the largest difference from the unpipelined model's losses is {difference:.2g}")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
