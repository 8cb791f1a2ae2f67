"""What `pipit train` prints before and after its work."""

from operator import truediv

from pipit_model.inputs.errors import listed
from pipit_model.training.dataset import Confusion, Examples
from pipit_server.cli.remote import harmless, print_notes

_WIDEST_MATRIX = 30  # classes; beyond it, the confusions are listed

Recalls = dict[str, tuple[int, int]]  # for each validated class, how many were found, of how many


def introduce(examples: Examples, what: str) -> None:
    print_notes(examples.notes)
    print(
        f"{len(examples.targets)} {what} in {len(examples.labels)} classes: "
        f"{len(examples.training)} to learn from, {len(examples.validation)} to validate on",
        flush=True,
    )


def report(confusion: Confusion, labels: list[str], how: str, is_balanced: bool) -> None:
    sizes, total = confusion.sum(1), confusion.sum()
    recalls = {
        label: (confusion[at, at], sizes[at]) for at, label in enumerate(labels) if sizes[at]
    }
    baseline = f"{labels[sizes.argmax()]!r:.40} would get {_share(sizes.max(), total)}"
    lines = [
        f"Validation accuracy: {_share(confusion.trace(), total)}, {how}",
        f"Always answering {baseline}",
        "",
        *(_matrix if len(labels) <= _WIDEST_MATRIX else _worst)(confusion, labels, recalls),
        "",
    ]
    print(*map(harmless, lines), sep="\n", flush=True)
    missed = [x for x, (right, size) in recalls.items() if right < size / 2 < sizes.max() / 4]
    if missed and not is_balanced:
        advice = "--balance catches more of them, at the price of more false alarms"
        print_notes([f"most examples of the rarer {listed(missed)} are missed: {advice}"])


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%} ({part} of {whole})"


def _matrix(confusion: Confusion, labels: list[str], recalls: Recalls) -> list[str]:
    rows = [["", *labels, "recall"]]
    for label, counts in zip(labels, confusion, strict=True):
        recall = f"{truediv(*recalls[label]):.1%}" if label in recalls else "-"
        rows.append([label, *map(str, counts), recall])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.rjust, row, widths)) for row in rows)
    return ["Confusion matrix (a row is the true class, a column the predicted one):", *lines]


def _worst(confusion: Confusion, labels: list[str], recalls: Recalls) -> list[str]:
    pairs = zip(*confusion.nonzero(), strict=True)
    mistakes = sorted(((confusion[a, b], a, b) for a, b in pairs if a != b), reverse=True)
    lowest = sorted(recalls, key=lambda label: truediv(*recalls[label]))
    return [
        "Commonest confusions:",
        *(f"{n:>6}  {labels[a]} taken for {labels[b]}" for n, a, b in mistakes[:_WIDEST_MATRIX]),
        "Lowest recalls:",
        *(f"  {label}: {_share(*recalls[label])}" for label in lowest[:_WIDEST_MATRIX]),
    ]
