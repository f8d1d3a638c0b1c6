import pytest
from typer.testing import CliRunner

from server.cli import app
from steering import Model
from steering.errors import SextusError
from tests import tiny


class Site:
    """A saved model and `sextus import` for it."""

    def __init__(self, folder, stock):
        self.stock, self.model, self.out = stock, tiny.save(stock, folder / "model"), folder / "out"

    def run(self, kind, *arguments):
        line = ["import", kind, self.model, *arguments, "--out", self.out]
        result = CliRunner().invoke(app, list(map(str, line)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def refusal(self, kind, *arguments):
        before = sorted(self.out.parent.iterdir())
        with pytest.raises(SextusError) as caught:
            self.run(kind, *arguments)
        assert sorted(self.out.parent.iterdir()) == before
        assert "\n" not in str(caught.value)
        return str(caught.value)

    def serve(self, *others, device="cpu", **limits):
        limits = {"kv_cache_gib": 0.02, "device": device, "dtype": "float32"} | limits
        return Model.load(self.model, bundles=[self.out, *others], **limits)


@pytest.fixture
def site_for(tmp_path):
    return lambda stock: Site(tmp_path, stock)


@pytest.fixture
def site(site_for):
    return site_for(tiny.stock())
