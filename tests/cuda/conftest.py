import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from pipit_model.kernels.formats import FORMATS
from tests.cuda import compiling, interpreter
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="package")
def interpreted():
    """Calls a function in a process where Triton interprets its kernels.

    Triton chooses between compiling and interpreting when it is imported, and another test may
    have imported it into this process already.
    """
    pytest.importorskip("triton")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, interpreter.switch_on) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="package")
def compiler():
    """A process in which Triton compiles for a GPU that is not there."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), compiling.switch_on)
    yield pool
    pool.shutdown(cancel_futures=True)


@pytest.fixture(scope="package", autouse=True)
def builds(request, compiler):
    """Compiling is slow, so it starts with the first test here, if a later one will want it."""
    wanted = [
        (item.callspec.params["capability"], item.callspec.params["dtype"])
        for item in request.session.items
        if item.name.startswith("test_every_kernel_compiles")
    ]
    return {
        (capability, dtype): compiler.submit(
            compiling.build_every_kernel, capability, FORMATS[dtype]
        )
        for capability, dtype in wanted
    }


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """Each family's folder, and the transformers model that was saved there."""
    folders = {family: tmp_path_factory.mktemp(family) for family in ("gpt2", "qwen3")}
    return {family: (path, save_tiny_model(path, family)) for family, path in folders.items()}
