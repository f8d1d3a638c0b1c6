"""The flow's starting point: an SVD basis, a gate, and a field fitted by flow matching."""

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from steering.flow.correction import Flow, FlowSettings

_STEPS = 400
_LIMIT = 1.5


def match_flow(settings: FlowSettings, sources: Tensor, targets: Tensor, anchors: Tensor) -> Flow:
    """Carry each source to its target, and close the gate on `anchors`. All are [n, width]."""
    flow = Flow(settings, sources.shape[1])
    with torch.no_grad():
        states = torch.cat([sources, anchors])
        flow.centre.copy_(states.mean(0))
        _, spreads, components = torch.linalg.svd(states - flow.centre, full_matrices=False)
        spreads = spreads[: settings.code] / len(states) ** 0.5
        # Half-whitened: faint components count, but their noise does not drown the strong ones.
        flow.encoder.copy_(components[: settings.code].T / (spreads * spreads.mean()).sqrt())
        flow.basis.copy_(torch.linalg.svd(targets, full_matrices=False).Vh[: settings.rank])
        ends = targets @ flow.basis.T
        flow.unit.copy_(ends.square().mean().sqrt())
        flow.limit.copy_(_LIMIT * targets.norm(dim=1).median())
        ends /= flow.unit
        code, starts = flow.encode(sources)

        is_source = [True] * len(sources) + [False] * len(anchors)
        gate = LogisticRegression(C=0.3, max_iter=1000).fit(flow.encode(states)[0], is_source)
        flow.gate.weight.copy_(torch.from_numpy(gate.coef_))
        flow.gate.bias.copy_(torch.from_numpy(gate.intercept_))

    optimiser = torch.optim.AdamW(flow.field.parameters(), lr=3e-3, weight_decay=0.1)
    for _ in range(_STEPS):
        rows, time = torch.randint(len(ends), (256,)), torch.rand(256, 1)
        points = torch.lerp(starts[rows], ends[rows], time)
        velocity = flow.field.velocity(points, time, flow.field.code(code[rows]))
        optimiser.zero_grad()
        (velocity - (ends - starts)[rows]).square().mean().backward()
        optimiser.step()
    return flow
