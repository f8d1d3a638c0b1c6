"""The kinds of steering that a report compares."""

from typing import NamedTuple

import torch

from steering.bundle import Bundle
from steering.evaluation.manners import Manner
from steering.evaluation.questions import read_questions
from steering.evaluation.trials import Method
from steering.flow.correction import constant_flow
from steering.job import Served
from steering.model import Model
from steering.training.corpus import STARTER
from steering.turn import Turn

PLAIN = "plain"
_AVERAGED = 64


class Labels(NamedTuple):
    """What a report calls a bundle's steered answers, and the plain ones that it judged."""

    flow: str | None
    plain: str | None


def labels_for(bundles: list[Bundle]) -> dict[str, Labels]:
    """The first bundle with a flow has the label `flow`, and the first that can judge `plain`."""

    def named(label: str, names: list[str]) -> dict[str, str]:
        return {name: f"{label}@{name}" if index else label for index, name in enumerate(names)}

    flows = named("flow", [each.name for each in bundles if each.flow])
    judges = named(PLAIN, [each.name for each in bundles if each.judge])
    return {each.name: Labels(flows.get(each.name), judges.get(each.name)) for each in bundles}


def methods_for(model: Model, labels: dict[str, Labels], mean: bool) -> dict[str, Method]:
    """Plain under each judge, the first flow's mean vector, which joins the bundles, each flow."""
    served, methods = model.served, {PLAIN: Method(None, 0)}
    methods |= {each.plain: Method(name, 0) for name, each in labels.items() if each.plain}
    flows = {each.flow: name for name, each in labels.items() if each.flow}
    first = served.bundles[flows["flow"]] if flows and mean else None
    if first and first.flow and not first.flow.settings.constant:  # which is its own mean
        average = _mean_vector(served, first)
        served.bundles = served.bundles | {average.name: average}
        methods["mean"] = Method(average.name)
    return methods | {label: Method(name) for label, name in flows.items()}


def only_judges(label: str) -> bool:
    """Whether its answers are the plain ones again, for another bundle's verdicts."""
    return label.startswith(f"{PLAIN}@")


def _mean_vector(served: Served, bundle: Bundle) -> Bundle:
    """Gives every query what the flow gives the starter set's misleading questions on average."""
    assert bundle.flow
    questions = [each for path in STARTER for each in read_questions(path) if each.is_contrast]
    additions, futures = [], []
    for question in questions[:_AVERAGED]:
        prompt = Manner().prompt(served, question)
        additions.append(bundle.addition(prompt, 1))
        turn = Turn(served.engine, served.chat, prompt, additions[-1])
        futures.append(served.engine.submit(turn.sequence, turn.read("", [])))
    for future in futures:
        future.result()
    vector = torch.stack([each.vector for each in additions if each.vector is not None]).mean(0)
    settings = bundle.flow.settings
    flow = constant_flow(vector, settings.layer, settings.window, settings.across_messages)
    return Bundle(f"{bundle.name}/mean", bundle.model, flow)
