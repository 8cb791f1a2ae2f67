"""What `pipit train` prints before and after its work."""

from pipit_model.training.dataset import Confusion, Examples
from pipit_server.cli.remote import harmless, print_notes

_WIDEST_MATRIX = 30  # classes; beyond it, the confusions are listed


def introduce(examples: Examples, what: str) -> None:
    print_notes(examples.notes)
    print(
        f"{len(examples.targets)} {what} in {len(examples.labels)} classes: "
        f"{len(examples.training)} to learn from, {len(examples.validation)} to validate on",
        flush=True,
    )


def report(confusion: Confusion, labels: list[str], how: str) -> None:
    right, total = confusion.trace(), confusion.sum()
    print(f"Validation accuracy: {right / total:.1%} ({right} of {total}), {how}")
    print("", *map(harmless, _confusion(confusion.tolist(), labels)), "", sep="\n")


def _confusion(counts: list[list[int]], labels: list[str]) -> list[str]:
    if len(labels) > _WIDEST_MATRIX:
        mistakes = [
            (count, labels[true], labels[predicted])
            for true, row in enumerate(counts)
            for predicted, count in enumerate(row)
            if count and true != predicted
        ]
        worst = sorted(mistakes, reverse=True)[:_WIDEST_MATRIX]
        return ["Commonest confusions:", *(f"{n:>6}  {a} taken for {b}" for n, a, b in worst)]
    rows = [["", *labels]]
    rows += ([label, *map(str, row)] for label, row in zip(labels, counts, strict=True))
    sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.rjust, row, sizes)) for row in rows)
    return ["Confusion matrix (a row is the true class, a column the predicted one):", *lines]
