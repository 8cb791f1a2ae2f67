"""Each C kernel's time in a real step, beside the limits that bytes and arithmetic set."""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.compare.machine import describe_machine
from benchmarks.kernels.steps import Shape, decoder_steps, encoder_steps
from benchmarks.kernels.timing import WHOLE, load_build, seconds_by_label, time_step
from benchmarks.kernels.work import Work, work_of
from pipit_model.checkpoint.source import locate
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels.cpu import _native
from pipit_server.kinds import checkpoint_type

Rounds = list[dict[str, float]]  # seconds by label


def _shape(text: str) -> Shape:
    sequences, _, tokens = text.rpartition("x")
    return int(sequences or 1), int(tokens)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("model", help="a hub id or a folder, of a language model or an encoder of text")
    add("steps", nargs="+", type=_shape, help="tokens of one sequence, or SEQUENCESxTOKENS")
    add("--dtype", default="auto")
    add("--context", type=int, default=64, help="tokens before the step, in each sequence")
    add("--rounds", type=int, default=21)
    add("--against", type=Path, nargs="+", default=[], help="other builds of the extension")
    return parser.parse_args()


def _ratio(ours: Rounds, theirs: Rounds, label: str) -> float:
    """The median of the pairs' ratios, which a drift in the machine's speed leaves alone."""
    return median(a[label] / b[label] for a, b in zip(ours, theirs, strict=True))


def _print_kernels(works: list[Work], by_build: list[Rounds], rates: tuple[float, float]) -> None:
    ours, *others = by_build
    columns = ("calls", "ms", "by bytes", "by sums", "to limit", *["to other"] * len(others))
    print(f"{'':26}" + "".join(f"{column:>10}" for column in columns))
    for label in sorted(ours[0], key=lambda label: (label == WHOLE, -ours[0][label])):
        calls = [work for work in works if label in (work.label, WHOLE)]
        reading = [work.bytes / rates[0] for work in calls]
        multiplying = [work.products / rates[1] for work in calls]
        limit, seconds = sum(map(max, reading, multiplying)), median(r[label] for r in ours)
        figures = [1000 * seconds, 1000 * sum(reading), 1000 * sum(multiplying)]
        figures += [limit and seconds / limit, *(_ratio(ours, other, label) for other in others)]
        cells = "".join(f"{figure:10.3f}" if figure else " " * 10 for figure in figures)
        print(f"{label:26}{len(calls) or '':>10}{cells}")


def main() -> None:
    args, machine = _arguments(), describe_machine()
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    rates = 1e9 * machine["read_gb_per_second"], 1e9 * machine["fp32_gflops"] / 2
    folder, threads = locate(args.model, checkpoint_type), machine["cores"]
    if checkpoint_type(folder) is DecoderCheckpoint:
        steps = decoder_steps(folder, args.dtype, threads, args.steps, args.context)
    else:
        steps = encoder_steps(folder, args.dtype, threads, args.steps)
    builds = [_native, *map(load_build, args.against)]
    has_vnni = _native.variants()[0].endswith(("vnni", "dot"))
    works = [
        [work_of(name, arguments, has_vnni) for name, arguments, _ in calls]
        for calls, _ in (time_step(step, _native, keeps_arguments=True) for step in steps)
    ]

    timed: list[list[Rounds]] = [[[] for _ in builds] for _ in steps]  # by step, then by build
    for number in range(args.rounds):
        for step, work, by_build in zip(steps, works, timed, strict=True):
            turns = list(zip(builds, by_build, strict=True))
            for build, rounds in reversed(turns) if number % 2 else turns:
                rounds.append(seconds_by_label(step, build, [each.label for each in work]))

    for (sequences, tokens), work, by_build in zip(args.steps, works, timed, strict=True):
        pairs = zip(by_build, timed[0], strict=True)
        to_first = ", ".join(f"{_ratio(rounds, first, WHOLE):.2f}" for rounds, first in pairs)
        print(f"\n{sequences} x {tokens} tokens; to the first step, by build: {to_first}")
        _print_kernels(work, by_build, rates)


if __name__ == "__main__":
    main()
