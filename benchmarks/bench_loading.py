"""Each rank's peak resident memory while a Pipeline is built from a model's name.

It counts from after a pipeline of the same model with tiny sizes, which has loaded the libraries.
"""

import argparse
import os
import re
import sys
from importlib import import_module
from pathlib import Path

import harness
import pipeloom
import torch
import torch.distributed as dist


def resident(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def work(name: str, ranks: int) -> None:
    transformers = import_module("transformers")
    tokens = torch.arange(2 * ranks * 32).view(2 * ranks, -1) % 64
    batch = {"input_ids": tokens, "labels": tokens}
    tiny = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=ranks, vocab_size=64)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny, dtype=torch.float32)
    pipeloom.Pipeline(model, batch, microbatches=2, weights=False, seconds=0.1, progress=None)
    del model

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    pipeline = pipeloom.Pipeline(
        name, batch, microbatches=2 * ranks, dtype=torch.float32, seconds=1, progress=None
    )
    peak = resident("VmHWM") - before
    assert pipeline.layers is not None and isinstance(pipeline.layers.weights, list)
    own, layer = sum(w.nbytes for w in pipeline.parameters()), max(pipeline.layers.weights)
    harness.report_target(
        f"rank {dist.get_rank()}: {peak / 1e6:.0f} MB, over its {own / 1e6:.0f} of weights and a "
        f"layer of {layer / 1e6:.0f}",
        peak / (own + layer),
        most=1.25,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=harness.positive, default=2)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        return harness.launch_again(args.ranks)
    work(args.model, args.ranks)
    return 0


if __name__ == "__main__":
    sys.exit(main())
