import pytest
import torch
from hypothesis import settings

from steering import Model
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A tiny random model with a random bundle."""
    stock = tiny.stock()
    with tiny.serve(stock, tiny.bundle(stock), tmp_path_factory.mktemp("small")) as model:
        yield model


@pytest.fixture(scope="session")
def real():
    """The default model with its shipped bundle, in float32, where equal means the same tokens."""
    with Model.load(device="cpu", dtype="float32", step_tokens=48) as model:
        yield model
