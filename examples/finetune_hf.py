"""Fine-tunes a Hugging Face language model, split over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/finetune_hf.py --check

Each batch is padded to its longest line, so shapes change from step to step.
"""

import argparse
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
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

IGNORED = -100
TOLERANCE = 1e-3


def make_batches(args: argparse.Namespace) -> Iterator[dict[str, Tensor]]:
    """The arguments of the model's forward. Every rank draws the same."""
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    lines = [line.strip() for line in args.text.read_text(encoding="utf-8").splitlines()]
    encoded = tokenizer(lines or [""], truncation=True, max_length=args.max_length + 1).input_ids
    samples = [torch.tensor(ids) for ids in encoded if len(ids) > 1]
    if not samples:
        sys.exit(f"{args.text} has no line of two tokens or more")
    choices = random.Random(args.seed)
    for _ in range(args.steps):
        rows = choices.choices(samples, k=args.batch_size)
        labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)
        mask = labels != IGNORED
        yield {"input_ids": labels * mask, "attention_mask": mask.long(), "labels": labels}


def unpipelined_losses(args: argparse.Namespace, device: torch.device) -> list[float]:
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=args.lr)
    losses = []
    for batch in make_batches(args):
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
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


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--schedule", help="a name, a name with its size, or a file; by default it is searched")
    add("--memory", help="each rank's limit, such as 70GB")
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
    if not dist.is_initialized() and "RANK" not in os.environ:
        sys.exit("start this with torchrun, as in: torchrun --standalone --nproc-per-node 2")
    batches = list(make_batches(args))
    is_name = args.schedule is None or not (":" in args.schedule or Path(args.schedule).exists())
    losses = []
    with pipeloom.Pipeline(
        args.model,
        max(batches, key=lambda batch: batch["labels"].numel()),
        microbatches=args.microbatches if is_name else None,
        memory=args.memory,
        schedule=args.schedule,
        dtype=torch.float32,
        training=not args.check,
        seed=args.seed,
    ) as pipeline:
        rank = dist.get_rank()
        optimizer = torch.optim.AdamW(pipeline.parameters(), lr=args.lr)
        for step, batch in enumerate(batches):
            loss = pipeline.step(batch, max_grad_norm=args.max_grad_norm).loss
            optimizer.step()
            optimizer.zero_grad()
            assert loss is not None
            losses.append(loss.item())
            if rank == 0:
                length = batch["labels"].shape[1] - 1
                print(f"step {step}: length {length}, loss {losses[-1]:.6f}", flush=True)
        if args.save:
            pipeline.save_pretrained(args.save)
    if args.save and rank == 0:
        tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
        tokenizer.save_pretrained(args.save)
    dist.destroy_process_group()

    if not args.check or rank > 0:
        return 0
    wanted = torch.tensor(unpipelined_losses(args, pipeline.device), dtype=torch.float64)
    difference = (torch.tensor(losses, dtype=torch.float64) - wanted).abs().max().item()
    print(f"the largest difference from the unpipelined model's losses is {difference:.2g}")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
