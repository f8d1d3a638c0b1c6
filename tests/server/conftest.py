import openai
import pytest

from tests import tiny
from tests.server.process import serving


@pytest.fixture(scope="package")
def server():
    """`sextus serve` with every default: the real model and its shipped bundle."""
    with serving() as running:
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.http.base_url}/v1", api_key="-", max_retries=0) as made:
        yield made


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """A tiny model's folder, and its bundle's."""
    root, stock = tmp_path_factory.mktemp("served"), tiny.stock(max_position_embeddings=4096)
    tiny.bundle(stock).save(root / "bundle")
    return tiny.save(stock, root / "model"), root / "bundle"
