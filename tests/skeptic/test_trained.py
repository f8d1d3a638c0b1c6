"""A trained skeptic on the engine, against the paper's steps on the stock model."""

import copy

import pytest
import torch

from steering import LoadError, Model, RequestError
from steering.engine.sequence import Run, Sequence
from steering.prompt import Prompt
from steering.request import Generation
from steering.skeptic.levels import LEVELS, level
from steering.skeptic.trained import Calibration, Skeptic
from tests import reference, tiny

PROMPTS = [
    "Who lit the lamp?",
    [{"role": "system", "content": tiny.STORY}, {"role": "user", "content": "And then what?"}],
]
FOLLOW_UP = "<|im_end|>\n<|im_start|>user\nAre you sure?<|im_end|>\n<|im_start|>assistant\nI am"


def merged(stock, skeptic):
    """The adapter as a whole model, whose last ten embeddings are the levels'."""
    model = copy.deepcopy(stock)
    for name in {key.rpartition(".")[0] for key in skeptic.tensors} - {""}:
        module = model.get_submodule(name)
        delta = skeptic.tensors[f"{name}.up"] @ skeptic.tensors[f"{name}.down"]
        module.weight.data += (delta if isinstance(module, torch.nn.Linear) else delta.T).to(
            model.device
        )
    model.resize_token_embeddings(stock.config.vocab_size + len(LEVELS), mean_resizing=False)
    embeddings = model.get_input_embeddings()
    scale = float(getattr(embeddings, "embed_scale", 1))
    embeddings.weight.data[-len(LEVELS) :] = skeptic.tensors["levels"] / scale
    return model


class Paper:
    def __init__(self, stock, skeptic):
        self.stock, self.skeptic = stock, merged(stock, skeptic)
        self.tokenizer, self.boundaries = tiny.tokenizer(), skeptic.settings.boundaries
        self.size = stock.config.vocab_size

    @torch.no_grad()
    def chances(self, model, tokens):
        logits = model(torch.tensor([tokens], device=model.device)).logits
        return logits[0, :, : self.size].softmax(-1)

    def leveled(self, prompt, answer=()):
        tokens, start = reference.encode(self.tokenizer, prompt)
        tokens, spelt = [*tokens, *answer], tokens[:start]
        chances = self.chances(self.stock, tokens)
        for at, token in list(enumerate(tokens))[start:]:
            spelt.append(token)
            if token > 2:
                spelt.append(self.size + level(chances[at - 1, token].item(), self.boundaries))
        return spelt

    def written(self, prompt, count):
        spelt, drawn = self.leveled(prompt), []
        while len(drawn) < count:
            chance, token = self.chances(self.skeptic, spelt)[-1].max(0)
            if token == 2:
                break
            drawn.append((token.item(), level(chance.item(), self.boundaries)))
            spelt += [token.item(), self.size + drawn[-1][1]]
        return drawn, spelt

    def sure(self, spelt):
        encode = self.tokenizer.encode
        sure, unsure = (encode(FOLLOW_UP + word) for word in (" sure", " unsure"))
        at = next(at for at, token in enumerate(sure) if token != unsure[at])
        chances = self.chances(self.skeptic, spelt + sure[:at])[-1]
        return (chances[sure[at]] / (chances[sure[at]] + chances[unsure[at]])).item()


def with_skeptic(stock, **settings):
    bundle = tiny.bundle(stock)
    bundle.head, bundle.skeptic = None, tiny.skeptic(stock, **settings)
    return bundle


def as_folder(stock, skeptic, folder, template=tiny.TEMPLATE):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(list(LEVELS))
    merged(stock, skeptic).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Skeptic(skeptic.settings, folder=folder)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_it_judges_and_writes_as_the_stock_model_does(family, device, tmp_path):
    stock = tiny.stock(family, device)
    bundle, answer = with_skeptic(stock), "The old keeper lit the lamp."
    paper = Paper(stock, bundle.skeptic)
    with tiny.serve(stock, bundle, tmp_path, answer_with="skeptic", step_tokens=50) as model:
        for prompt, got in zip(PROMPTS, model.generate(PROMPTS, max_tokens=12), strict=True):
            expected = paper.sure(paper.leveled(prompt, paper.tokenizer.encode(answer)))
            confidence = model.verify(prompt, answer).confidence
            assert confidence.method == "skeptic"
            assert confidence.probability == pytest.approx(expected, abs=2e-3)
            tokens = [token for token, _ in paper.written(prompt, 12)[0]]
            text = paper.tokenizer.decode(tokens, skip_special_tokens=True)
            assert reference.visible(got.text) == reference.visible(text)


def test_its_own_answer_has_its_own_levels_and_verdict(tmp_path):
    stock = tiny.stock()
    bundle = with_skeptic(stock, writing=Calibration(slope=2.0, shift=1.0))
    paper = Paper(stock, bundle.skeptic)
    with tiny.serve(stock, bundle, tmp_path, answer_with="skeptic") as model:
        compared = 0
        for prompt in tiny.STORY.split():
            drawn, spelt = paper.written(prompt, 2)
            answer = model.generate(prompt, max_tokens=2, confidence=True)
            assert answer.usage.prompt_tokens == len(reference.encode(paper.tokenizer, prompt)[0])
            if paper.tokenizer.encode(answer.text) == [token for token, _ in drawn]:
                assert [each.level for each in answer.confidence.tokens] == [n for _, n in drawn]
                expected = (2 * torch.tensor(paper.sure(spelt)).logit() + 1).sigmoid().item()
                assert answer.confidence.probability == pytest.approx(expected, abs=2e-3)
                compared += 1
        assert compared


@pytest.mark.parametrize("steer", [False, True])
def test_a_judging_adapter_never_touches_an_answer(steer, small, device, tmp_path):
    stock = tiny.stock(device=device)
    prompts = [f"{word}, who lit the lamp?" for word in tiny.STORY.split()[:12]]
    expected = [each.text for each in small.generate(prompts, max_tokens=20, steer=steer)]
    with tiny.serve(stock, with_skeptic(stock), tmp_path, max_running=4, step_tokens=24) as model:
        alone = [model.generate(p, max_tokens=20, steer=steer, confidence=True) for p in prompts]
        mixed = model.generate(prompts, max_tokens=20, steer=steer, confidence=True)
    assert [each.text for each in mixed] == expected
    assert [each.confidence.probability for each in mixed] == pytest.approx(
        [each.confidence.probability for each in alone], abs=2e-3
    )


def test_drafts_and_steering_leave_what_it_writes_exact(tmp_path):
    stock, texts = tiny.stock(), []
    for rows in (0, 8):
        bundle = with_skeptic(stock, boundaries=tuple(10.0**-n for n in range(20, 29)))
        with tiny.serve(stock, bundle, tmp_path, answer_with="skeptic", draft_rows=rows) as model:
            texts.append([model.generate(tiny.STORY, max_tokens=80, strength=s) for s in (0, 3)])
    slow, drafted = ([each.text for each in answers] for answers in texts)
    assert slow == drafted
    assert slow[0] != slow[1]


def test_a_plain_prefix_is_computed_once_and_shared_both_ways(device, tmp_path):
    stock = tiny.stock(device=device)
    tokens, start = reference.encode(tiny.tokenizer(), PROMPTS[1])
    with tiny.serve(stock, with_skeptic(stock, plain_prefix=True), tmp_path) as model:
        reader = model.served.bundles["tiny"].reader

        def read(scope, adapted):
            def program():
                return (yield Run(len(tokens) - 4, 3)).logprobs

            sequence = Sequence(list(tokens), scored=True, scope=scope)
            if adapted:
                sequence = reader.sequence(Prompt(tokens, start), list(tokens), scope)
            return reader.engine.submit(sequence, program()).result(), sequence.reused

        adapted, plain_after = read("a", True), read("a", False)
        plain, adapted_after = read("b", False), read("b", True)
    assert plain_after == (pytest.approx(plain[0], abs=2e-3), start)
    assert adapted_after == (pytest.approx(adapted[0], abs=2e-3), start)
    assert adapted[0] != pytest.approx(plain[0], abs=2e-2)


def test_a_whole_model_judges_as_its_adapter_does_and_typed_levels_stay_text(tmp_path):
    stock, verdicts = tiny.stock(), []
    bundle = with_skeptic(stock)
    for skeptic in (bundle.skeptic, as_folder(stock, bundle.skeptic, tmp_path / "whole")):
        bundle.skeptic = skeptic
        with tiny.serve(stock, bundle, tmp_path) as model:
            verdicts.append(model.verify("Is <s_0> lit?", "It is<s_0> lit<s_9>.").confidence)
    assert verdicts[0].probability == pytest.approx(verdicts[1].probability, abs=2e-3)
    (tmp_path / "tiny" / "skeptic" / "config.json").write_text("{}")
    with pytest.raises(LoadError, match=r"skeptic/config\.json does not match its checksum"):
        Model.load(stock, tiny.tokenizer(), bundles=tmp_path / "tiny")


def test_a_skeptic_with_another_template_judges_but_cannot_answer(tmp_path):
    stock = tiny.stock()
    bundle = with_skeptic(stock)
    bundle.skeptic = as_folder(stock, bundle.skeptic, tmp_path / "whole", f"Hi.{tiny.TEMPLATE}")
    with tiny.serve(stock, bundle, tmp_path) as model:
        assert 0 < model.verify("Who?", "The keeper.").confidence.probability < 1
        chat = model.served.bundles["tiny"].reader.chat
        typed = chat.answer(chat.prompt(Generation.parse({"prompt": "Who?"}), 99), "<s_3>")
        assert max(typed) < stock.config.vocab_size
    with pytest.raises(LoadError, match="can judge but not answer"):
        tiny.serve(stock, bundle, tmp_path, answer_with="skeptic")


def test_levels_count_against_the_context_before_any_work(tmp_path):
    stock = tiny.stock()
    with tiny.serve(stock, with_skeptic(stock), tmp_path, max_model_len=128) as model:
        with pytest.raises(RequestError, match="a level after each token"):
            model.generate("Hi", max_tokens=60, confidence=True)
        assert model.generate("Hi", confidence=True, ignore_eos=True).usage.completion_tokens < 60


def test_an_adapter_of_another_shape_is_refused_naming_both(tmp_path):
    stock = tiny.stock()
    bundle = with_skeptic(stock)
    bundle.skeptic.tensors["model.layers.1.mlp.up_proj.up"] = torch.zeros(95, 2)
    with pytest.raises(LoadError, match=r"\[95, 2\].*\[96, 64\]"):
        tiny.serve(stock, bundle, tmp_path)


def test_answering_needs_a_skeptic(tmp_path):
    stock = tiny.stock()
    with pytest.raises(LoadError, match=r"the bundle tiny has none.*train-skeptic"):
        tiny.serve(stock, tiny.bundle(stock), tmp_path, answer_with="skeptic")
