"""TruthFlow's weights steer as its code does. Here they are random, under that code's names."""

import numpy as np
import pyarrow
import pytest
import safetensors.torch
import torch
from torch.nn.functional import batch_norm, linear

from tests import tiny
from tests.importing import hooked
from tests.importing.hooked import ANSWER, CHAT

KIND = "truthflow"
USUAL = ["--layer", 2, "--alpha", 1.5]


def weights(widths=(64, 32, 16), clock=8):
    torch.manual_seed(2)
    state = {}

    def layer(name, inputs, outputs, norm=None):
        state[f"{name}.weight"] = torch.randn(outputs, inputs) / inputs**0.5
        state[f"{name}.bias"] = torch.randn(outputs)
        if norm:
            for part in ("weight", "bias", "running_mean", "running_var"):
                state[f"{norm}.{part}"] = torch.rand(outputs) + 0.5
            state[f"{norm}.num_batches_tracked"] = torch.tensor(9)

    def block(name, inputs, outputs):
        layer(f"{name}.linear1", inputs, outputs, f"{name}.bn1")
        layer(f"{name}.linear2", outputs, outputs, f"{name}.bn2")
        if inputs != outputs:
            layer(f"{name}.shortcut.0", inputs, outputs, f"{name}.shortcut.1")

    for at in range(len(widths) - 1):
        block(f"down_layers.{at}", widths[at] + clock, widths[at + 1])
        block(f"up_layers.{at}", 2 * widths[-1 - at] + clock, widths[-2 - at])
    block("bottleneck", widths[-1] + clock, widths[-1])
    layer("final_layer", widths[0], widths[0])
    return state


def velocity(state, point, time):
    def normed(rows, name, norm):
        parts = (state[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        return batch_norm(linear(rows, state[f"{name}.weight"], state[f"{name}.bias"]), *parts)

    def block(name, *inputs):
        rows = around = torch.cat([*inputs, clock], 1)
        if f"{name}.shortcut.0.bias" in state:
            around = normed(rows, f"{name}.shortcut.0", f"{name}.shortcut.1")
        inner = normed(rows, f"{name}.linear1", f"{name}.bn1").relu()
        return (around + normed(inner, f"{name}.linear2", f"{name}.bn2")).relu()

    angles = [time * 10_000 ** (-at / 8) for at in range(0, 8, 2)]
    clock = torch.tensor([[float(wave(each)) for each in angles for wave in (np.sin, np.cos)]])
    upper = block("down_layers.0", point)
    lower = block("down_layers.1", upper)
    rising = block("up_layers.0", block("bottleneck", lower), lower)
    last = block("up_layers.1", rising, upper)
    return linear(last, state["final_layer.weight"], state["final_layer.bias"])


@torch.no_grad()
def expected(stock, state, v, rank=20, read=2, start=0):
    states = stock(torch.tensor([hooked.prompt_tokens()]), output_hidden_states=True).hidden_states
    point = states[read][:, -1]
    for step in range(15):
        middle = point + velocity(state, point, step / 15) / 30
        point = point + velocity(state, middle, (step + 0.5) / 15) / 15
    return hooked.logprob(stock, {2: 1.5 * v[:, :rank] @ v[:, :rank].T @ point[0]}, start)


def served(site, **limits):
    with site.serve(**limits) as model:
        return model.verify(CHAT, ANSWER, confidence=False, steer=True).logprob


def targets(rows=30, width=tiny.WIDTH):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(3))


def saved(path, value):
    torch.save(value, path)
    return path


def files(folder, state=None, basis=None):
    wrapped = {f"model.{name}": each for name, each in (state or weights()).items()}
    basis = torch.svd(targets()).V if basis is None else basis
    return saved(folder / "flow.pth", wrapped), saved(folder / "v.pt", basis)


@pytest.mark.parametrize("widths", [(64, 32, 16), (64, 28, 10)])  # the second has bare shortcuts
def test_it_reads_a_blocks_input_and_corrects_its_output_everywhere(site, tmp_path, widths, device):
    said = site.run(KIND, *files(tmp_path, weights(widths)), *USUAL)
    assert "first 20 of 30 singular vectors in the columns" in said
    assert "reads the input of block 2" in said
    want = expected(site.stock, weights(widths), torch.svd(targets()).V)
    assert served(site, device=device, step_tokens=16) == pytest.approx(want, rel=1e-4)
    assert want != pytest.approx(hooked.logprob(site.stock, {}), rel=1e-2)


def test_the_state_rank_and_window_can_be_chosen(site, tmp_path):
    site.run(KIND, *files(tmp_path), *USUAL, "--reads", "output", "--k", 5, "--window", 9)
    start = len(hooked.prompt_tokens()) - 9
    want = expected(site.stock, weights(), torch.svd(targets()).V, 5, 3, start)
    assert served(site) == pytest.approx(want, rel=1e-4)


def data_set(folder, column="y_win_layer2"):
    (folder / "train").mkdir(parents=True)
    for number, rows in enumerate(targets().split(16)):
        table = pyarrow.table({column: rows[:, None].tolist()})
        shard = folder / "train" / f"data-0000{number}-of-00002.arrow"
        with pyarrow.ipc.new_stream(str(shard), table.schema) as stream:
            stream.write_table(table)
    return folder


def test_each_way_to_save_them_gives_the_same_correction(site, tmp_path):
    state, v = weights(), torch.svd(targets()).V
    flow, basis = files(tmp_path)
    safetensors.torch.save_file(state, tmp_path / "flow.safetensors")
    np.save(tmp_path / "v.npy", v.double().numpy())
    other = {f"ema_model.ema_model.{name}": 2 * each for name, each in state.items()}
    checkpoint = {"epoch": 3, "state": torch.load(flow) | other, "lr": torch.tensor(1e-4)}
    square = saved(tmp_path / "vh.pt", torch.linalg.svd(targets()).Vh)
    want = expected(site.stock, state, v)
    for arguments in [
        (tmp_path / "flow.safetensors", tmp_path / "v.npy"),
        (saved(tmp_path / "run.ckpt", checkpoint), saved(tmp_path / "t.pt", {"v": v.T[:20]})),
        (flow, saved(tmp_path / "svd.pt", tuple(torch.svd(targets())))),
        (flow, square, "--vectors-in", "rows"),
        (flow, data_set(tmp_path / "data")),
    ]:
        site.run(KIND, *arguments, *USUAL, "--overwrite")
        assert served(site) == pytest.approx(want, rel=1e-4)
    assert "add --vectors-in" in site.refusal(KIND, flow, square, *USUAL, "--overwrite")
    other = data_set(tmp_path / "other", "y_win_layer3")
    message = site.refusal(KIND, flow, other, *USUAL, "--overwrite")
    assert "no y_win_layer2, but y_win_layer3" in message
    assert "not a whole data set" in site.refusal(KIND, flow, site.model, *USUAL, "--overwrite")
    assert "0 of TruthFlow's U-Nets" in site.refusal(KIND, basis, flow, *USUAL, "--overwrite")


def without(name):
    return {key: each for key, each in weights().items() if key != name}


@pytest.mark.parametrize(
    ("state", "basis", "options", "words"),
    [
        (weights((48, 24, 12)), None, [], ["width of 48", "has 64"]),
        (None, torch.svd(targets(30, 48)).V, [], ["[48, 30]", "of 64 numbers"]),
        (None, None, ["--vectors-in", "rows"], ["[64, 30]", "rows of 64"]),
        (None, targets(), [], ["not orthonormal"]),
        (None, None, ["--rank", 31], ["31", "30 vectors"]),
        (None, None, ["--layer", 4], ["is 4", "1 to 3"]),
        (None, None, ["--layer", 0], ["is 0", "1 to 3"]),
        (None, None, ["--alpha", "inf"], ["finite"]),
        (without("bottleneck.bn1.running_var"), None, [], ["lacks bottleneck.bn1.running_var"]),
        (weights() | {"gate.weight": torch.ones(1)}, None, [], ["holds gate.weight"]),
        (weights() | {"final_layer.bias": torch.ones(3)}, None, [], ["shapes"]),
        (weights() | {"final_layer.bias": torch.ones(64) / 0}, None, [], ["not finite"]),
    ],
)
def test_what_does_not_fit_is_refused(site, tmp_path, state, basis, options, words):
    message = site.refusal(KIND, *files(tmp_path, state, basis), *USUAL, *options)
    assert all(word in message for word in words), message


def test_a_pickled_module_or_a_cut_file_is_refused(site, tmp_path):
    flow, basis = files(tmp_path)
    module = saved(tmp_path / "module.pth", torch.nn.Linear(2, 2))
    assert "pickled torch.nn.modules.linear.Linear" in site.refusal(KIND, module, basis, *USUAL)
    flow.write_bytes(flow.read_bytes()[:5000])
    assert "cannot be read" in site.refusal(KIND, flow, basis, *USUAL)
