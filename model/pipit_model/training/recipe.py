"""The settings of a training run. The command line reads its defaults here, without torch."""

from dataclasses import dataclass

# A step has no gradient, so it can be exported but not trained.
ACTIVATIONS = ("relu", "gelu", "silu", "tanh", "sigmoid")


class TrainingError(Exception):
    """The data or the settings cannot give a model. The message names the cause."""


@dataclass(frozen=True)
class Recipe:
    hidden: tuple[int, ...] = (128, 64)  # the widths of the dense layers
    channels: tuple[int, ...] = ()  # of each convolution; none for an MLP
    activation: str = "relu"
    layer_norm: bool = False
    dropout: float = 0.2
    epochs: int = 100
    batch_size: int = 32
    learning_rate: float = 3e-3
    validation: float = 0.2  # the share of each class that is held out
    patience: int = 20  # epochs without a better validation result before stopping
    seed: int = 0
    shortcut: bool = False  # a linear model beside the network, for a table
    balance: bool = False  # weigh each class alike, however few examples it has
    numbered_classes: bool = False  # the labels are classes, even if they look like measurements
    folders_are_classes: bool = False  # even if they look like the splits of a data set

    def __post_init__(self) -> None:
        counts = {
            "hidden": min(self.hidden, default=1),
            "channels": min(self.channels, default=1),
            "epochs": self.epochs,
            "batch size": self.batch_size,
            "patience": self.patience,
        }
        for name, count in counts.items():
            _require(count >= 1, name, count, "at least 1")
        _require(self.activation in ACTIVATIONS, "activation", self.activation, f"in {ACTIVATIONS}")
        _require(0 <= self.dropout < 1, "dropout", self.dropout, "at least 0 and under 1")
        _require(0 < self.validation < 1, "validation", self.validation, "between 0 and 1")
        rate = self.learning_rate
        _require(0 < rate <= 10, "learning rate", rate, "above 0 and at most 10")
        _require(0 <= self.seed < 2**63, "seed", self.seed, "from 0 to 2^63-1")


def _require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise TrainingError(f"{name} is {value}; it must be {expected}")


MLP = Recipe(shortcut=True)
CNN = Recipe(hidden=(128,), channels=(32, 64, 64), epochs=30, learning_rate=1e-3, patience=10)
