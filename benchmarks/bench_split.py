"""The backward of one transformer block, whole (B) and in two halves (I and W)."""

import harness
from harness import PIPELOOM, PYTORCH, Case

# Each linear layer's input and its output's gradient, for 256 tokens of float32: the attention's
# two layers, then the MLP's.
NEEDED_BYTES = 256 * 4 * ((256 + 768) + (256 + 256) + (256 + 1024) + (1024 + 256))


def main() -> None:
    args = harness.parser(__doc__, rounds=60).parse_args()
    with harness.start(args, ranks=1) as runners:
        for model, steps, title in (("linear", 100, "Linear(16,16)"), ("transformer", 3, "block")):
            whole, split = Case(model, "B", 1), Case(model, "I+W", 1)
            entries = [(runner, case) for runner in runners for case in (whole, split)]
            results = harness.take_turns(entries, args.rounds, steps)
            rows = harness.by_schedule(results, lambda sample, _: sample.seconds * 1e6)
            harness.compare(f"{title}, µs", rows)

    print()
    for name in rows["B"]:
        ratio = harness.ratio(rows["I+W"][name], rows["B"][name])
        if name == PYTORCH:
            print(f"  {name}, I+W over B on the block: {ratio:.3f}")
            continue
        harness.report_target(f"{name}, I+W over B on the block", ratio, most=1.03)
        harness.report_least_gain({"I+W": rows["I+W"]}, name)
        if name != PIPELOOM:
            continue
        sample = results[name, split][0]
        print(
            f"  {name} holds {sample.forward_bytes / 1024:.0f} KiB after F and"
            f" {sample.input_bytes / 1024:.0f} KiB after I;"
            f" W's matrix products need {NEEDED_BYTES / 1024:.0f} KiB"
        )


if __name__ == "__main__":
    main()
