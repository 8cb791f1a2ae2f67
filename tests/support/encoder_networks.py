"""Runs an encoder's folder on any backend, without an engine."""

import torch

from pipit_model.encoders.checkpoint import EncoderCheckpoint
from pipit_model.encoders.networks import text_network
from pipit_model.encoders.text_reader import ReadOptions, TextReader
from pipit_model.kernels.stages import finished
from tests.support.kernel_cases import assert_agrees


def outputs(folder, items, kernels, stage_tokens, apart=False):
    model = EncoderCheckpoint.open(folder)
    reader = TextReader(model, model.tokenizer_folder, None)
    network = text_network(model.body, model.head, kernels, reader.limit, stage_tokens)
    texts, _, errors = reader.read(items, ReadOptions(), {})
    assert not errors
    parts = [texts[at : at + 1] for at in range(len(texts))] if apart else [texts]
    return torch.cat([torch.tensor(finished(network.run([part]))) for part in parts])


def check_network(kernels, tolerance, folder):
    items = ["A small bird.", "Is it a bird or a plane? It is a bird, and a very small one."]
    assert_agrees(kernels, lambda backend: outputs(folder, items, backend, 400), 5 * tolerance)
