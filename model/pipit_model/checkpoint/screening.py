"""Refuses a model from its config alone, so that its weights need not be downloaded first."""

from pathlib import Path

from pipit_model.checkpoint.config import Config
from pipit_model.checkpoint.decoders import choose_family
from pipit_model.checkpoint.errors import CheckpointError
from pipit_model.checkpoint.lora import Adapter
from pipit_model.checkpoint.source import CONFIG_FILE, names_a_language_model
from pipit_model.checkpoint.tensors import StoredTensor, TensorIndex
from pipit_model.classifiers import resnet

# Real weights would bound what a config can make us build. These are far beyond any model.
_MOST_TENSORS, _LONGEST_AXIS = 2**16, 2**22


def refuse_unsupported(folder: Path) -> None:
    if Adapter.find(folder):
        return
    config = Config.read(folder / CONFIG_FILE)
    if names_a_language_model(config):
        choose_family(config)(config, _AnyTensors(folder))
    else:
        resnet.refuse_unsupported(config)


class _AnyTensors(TensorIndex):
    """Stands in for the weights, and has whatever tensor the config implies."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, {})
        self._budget = iter(range(_MOST_TENSORS))

    def require(self, name: str, *shape: int) -> StoredTensor:
        if next(self._budget, None) is None or max(shape) > _LONGEST_AXIS:
            raise CheckpointError(f"{self.folder / CONFIG_FILE} describes too large a model")
        return StoredTensor(name, self.folder, "F32", shape)
