"""The benchmark of the kernels counts the work that a model's shape implies."""

import shutil

import pytest

from benchmarks.kernels.steps import decoder_steps
from benchmarks.kernels.timing import PYTHON, WHOLE, load_build, seconds_by_label, time_step
from benchmarks.kernels.work import work_of
from pipit_model.decoders.checkpoint import DecoderCheckpoint
from pipit_model.kernels.cpu import _native


@pytest.mark.parametrize("shape", [(2, 3), (1, 40)], ids=["replayed", "eager"])
def test_it_counts_a_steps_work_and_runs_it_on_another_build(tiny_folder, tmp_path, shape):
    [step] = decoder_steps(tiny_folder, "float32", 1, [shape], context=20)
    calls, _ = time_step(step, _native, keeps_arguments=True)
    works = [work_of(name, arguments, has_vnni=False) for name, arguments, _ in calls]
    (sequences, tokens), layers = shape, DecoderCheckpoint.open(tiny_folder).spec.attentions
    keys_seen = sequences * sum(range(21, 21 + tokens))
    expected = [2 * keys_seen * layer.heads * layer.head_dim for layer in layers]
    assert [work.products for work in works if work.label == "attention"] == expected

    other = load_build(shutil.copy(_native.__file__, tmp_path))
    names, linear = [], other.linear
    other.linear = lambda *arguments: (names.append("linear"), linear(*arguments))
    seconds = seconds_by_label(step, other, [work.label for work in works])
    assert names == [call.name for call in calls if call.name == "linear"] != []
    assert seconds.keys() == {work.label for work in works} | {PYTHON, WHOLE}
