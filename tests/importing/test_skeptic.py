"""An imported skeptic gives the probability that stock transformers and peft give."""

import copy
import json

import peft
import pytest
import safetensors.torch
import torch

from tests import reference, tiny
from tests.importing.hooked import ANSWER, CHAT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

KIND = "skeptic"
BOUNDARIES = (0.05, 0.04, 0.03, 0.02, 0.01, 4e-3, 2e-3, 1e-3, 5e-4)
NAMES = [f"<doubt{level}>" for level in range(10)]
OWN = ["--boundaries", ",".join(map(str, BOUNDARIES)), "--tokens", "<doubt{}>"]
USUAL = [*OWN, "--question", "Sure?", "--dtype", "float32"]
SIZE = len(tiny.tokenizer())
NEW = list(range(SIZE, SIZE + 10))
OTHER_TEMPLATE = tiny.TEMPLATE.replace("\n", ": ")


def widened(stock, template=tiny.TEMPLATE, names=NAMES):
    model, tokenizer = copy.deepcopy(stock), tiny.tokenizer(template)
    tokenizer.add_tokens(names)
    model.resize_token_embeddings(max(len(tokenizer), stock.config.vocab_size), mean_resizing=False)
    return model, tokenizer


def train(base, base_folder, folder, config, embeddings=False):
    """Moves every weight that peft would train, and saves the adapter as peft does."""
    model, tokenizer = widened(base)
    model.name_or_path = str(base_folder)
    adapted = peft.get_peft_model(model, config).eval()
    torch.manual_seed(4)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=embeddings)
    tokenizer.save_pretrained(folder)
    return adapted, tokenizer


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": "all-linear"} | settings)


@torch.no_grad()
def probability(skeptic, tokenizer, scorer, boundaries=BOUNDARIES, names=NAMES):
    """That it is sure of ANSWER, whose levels, and the question's, are `scorer`'s."""
    prompt, start = reference.encode(tokenizer, CHAT)
    tokens, spelt = prompt + tokenizer.encode(ANSWER), prompt[:start]
    chances = scorer(torch.tensor([tokens])).logits[0].softmax(-1)
    for at in range(start, len(tokens)):
        spelt.append(tokens[at])
        if tokens[at] > 2:
            name = names[sum(chances[at - 1, tokens[at]] <= each for each in boundaries)]
            spelt.append(tokenizer.convert_tokens_to_ids(name))
    turns = [{"role": "assistant", "content": "@"}, {"role": "user", "content": "Sure?"}]
    text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    sure, unsure = (
        tokenizer.encode(f"{text.partition('@')[2]}I am {word}") for word in ("sure", "unsure")
    )
    at = next(at for at, token in enumerate(sure) if token != unsure[at])
    logits = skeptic(torch.tensor([spelt + sure[:at]])).logits[0, -1]
    return (logits[sure[at]] - logits[unsure[at]]).sigmoid().item()


def served(site, **limits):
    with site.serve(**limits) as model:
        confidence = model.verify(CHAT, ANSWER).confidence
    assert confidence.method == "skeptic"
    return pytest.approx(confidence.probability, abs=1e-3)


TOKENS = {"trainable_token_indices": NEW}
TABLES = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "trainable tokens": (lora(**TOKENS), False, True),
    "trainable tokens and saved embeddings": (lora(**TOKENS), True, True),
    "saved embeddings": (lora(), True, True),
    "own scales": (lora(use_rslora=True, rank_pattern={"q_proj": 4}, **TOKENS), False, True),
    "both tables": (lora(modules_to_save=TABLES), False, False),
    "one table": (lora(modules_to_save=TABLES[:1]), True, False),
    "a LoRA on the tables": (lora(target_modules=["q_proj", *TABLES]), True, False),
    "DoRA": (lora(use_dora=True, **TOKENS), False, False),
    "biases": (lora(bias="all", **TOKENS), False, False),
    "IA3": (peft.IA3Config(), True, False),
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("way", ADAPTERS)
def test_an_adapter_stays_one_if_it_can_and_is_merged_if_not(site_for, tmp_path, way, tied):
    config, embeddings, stays = ADAPTERS[way]
    site, folder = site_for(tiny.stock(tie_word_embeddings=tied)), tmp_path / "adapter"
    adapted, tokenizer = train(site.stock, site.model, folder, copy.deepcopy(config), embeddings)
    said = site.run(KIND, folder, *USUAL)
    assert probability(adapted, tokenizer, site.stock) == served(site)
    assert ("An adapter" in said, "Merged" in said) == (stays, not stays)
    assert (site.out / "skeptic").exists() != stays
    assert "MiB" in said
    assert "raw until `sextus calibrate`" in said


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt2", {}), ("gemma2", {}), ("phi3", {}), ("mistral", {"vocab_size": SIZE + 32})],
)
def test_an_adapter_stays_one_in_other_families(site_for, tmp_path, family, changes, device):
    site, folder = site_for(tiny.stock(family, **changes)), tmp_path / "adapter"
    adapted, tokenizer = train(site.stock, site.model, folder, lora(**TOKENS))
    assert "An adapter" in site.run(KIND, folder, *USUAL)
    assert probability(adapted, tokenizer, site.stock) == served(site, device=device)


def test_an_adapter_for_another_base_is_merged_into_it(site, tmp_path):
    base, folder = tiny.stock("qwen3", seed=5, hidden_size=32), tmp_path / "adapter"
    adapted, tokenizer = train(base, tmp_path / "gone", folder, lora(**TOKENS))
    tiny.save(base, tmp_path / "base")
    message = site.refusal(KIND, folder, *USUAL, "--base", site.model)
    assert all(word in message for word in ("does not fit", "32]", "64]")), message
    assert "Name the adapter's base with --base" in site.refusal(KIND, folder, *USUAL)
    assert "Merged" in site.run(KIND, folder, *USUAL, "--base", tmp_path / "base")
    assert probability(adapted, tokenizer, site.stock) == served(site)


def test_a_base_that_differs_only_under_the_lora_is_another_base(site, tmp_path):
    base, folder = copy.deepcopy(site.stock), tmp_path / "adapter"
    base.model.layers[1].mlp.up_proj.weight.data *= 1.5
    adapted, tokenizer = train(base, tiny.save(base, tmp_path / "base"), folder, lora(**TOKENS))
    assert "Merged" in site.run(KIND, folder, *USUAL)
    assert probability(adapted, tokenizer, site.stock) == served(site)


def whole(folder, **changes):
    parts = widened(tiny.stock("mistral", seed=6, hidden_size=32), **changes)
    for part in parts:
        part.save_pretrained(folder)
    return parts


def test_a_whole_model_judges_beside_a_kept_flow(site, tmp_path, device):
    model, tokenizer = whole(tmp_path / "whole")
    (tmp_path / "whole" / "optimizer.pt").write_bytes(b"not needed")
    tiny.bundle(site.stock).save(tmp_path / "tiny")
    said = site.run(KIND, tmp_path / "whole", *USUAL, "--keep", tmp_path / "tiny")
    assert f"adds {4 * model.num_parameters() / 2**20:.1f} MiB in float32" in said
    assert not list(site.out.rglob("optimizer.pt"))
    assert len({path.stat().st_mode for path in site.out.rglob("*.*")}) == 1
    assert probability(model, tokenizer, site.stock) == served(site, device=device)
    with site.serve(tmp_path / "tiny") as both:
        new, old = (
            both.generate("Who?", steer=True, max_tokens=9, bundle=n) for n in ("out", "tiny")
        )
    assert new.text == old.text


def test_one_with_another_template_gives_its_own_levels(site, tmp_path):
    model, tokenizer = whole(tmp_path / "whole", template=None)
    assert "--chat-template" in site.refusal(KIND, tmp_path / "whole", *USUAL)
    tokenizer.chat_template = OTHER_TEMPLATE
    (tmp_path / "form.jinja").write_text(OTHER_TEMPLATE, "utf-8-sig")
    site.run(KIND, tmp_path / "whole", *USUAL, "--chat-template", tmp_path / "form.jinja")
    assert probability(model, tokenizer, model) == served(site)


def test_it_may_have_fewer_levels_under_any_names(site, tmp_path):
    model, tokenizer = whole(tmp_path / "whole", names=["[no]", "[hm]", "[yes]"])
    names = ["[yes]", "[hm]", "[no]"]
    options = ["--boundaries", "0.004, 0.002", "--tokens", ", ".join(names)]
    site.run(KIND, tmp_path / "whole", *USUAL, *options)
    assert probability(model, tokenizer, site.stock, (0.004, 0.002), names) == served(site)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--tokens", "<s_{}>"], "no token <s_0> (its last added ones: <doubt7>"),
        (["--tokens", "a,b"], "9 boundaries make 10 levels, and --tokens names 2"),
        (["--boundaries", "0.1,0.2"], "each below the one before"),
        (["--boundaries", "high"], "numbers and commas"),
        (["--unsure", " sure"], "must differ"),
        (["--unsure", "<|im_end|>"], "special token"),
        (["--base", "other"], "--base is for an adapter"),
    ],
)
def test_settings_that_cannot_be_its_own_are_refused(site, tmp_path, options, words):
    whole(tmp_path / "whole")
    assert words in site.refusal(KIND, tmp_path / "whole", *USUAL, *options)


def test_an_adapter_that_is_not_whole_is_refused(site, tmp_path):
    folder = tmp_path / "adapter"
    train(site.stock, site.model, folder, lora())
    assert "lacks its level tokens' embeddings" in site.refusal(KIND, folder, *USUAL)
    train(site.stock, site.model, folder, lora(**TOKENS))
    path = folder / "adapter_model.safetensors"
    state = safetensors.torch.load(path.read_bytes())
    for changed, words in [
        ({k: v for k, v in state.items() if ".3." not in k}, "it lacks model.layers.3."),
        ({k: v for k, v in state.items() if "lora" in k}, "it lacks"),
        ({k.replace(".3.", ".4."): v for k, v in state.items()}, "has no model.layers.4."),
    ]:
        safetensors.torch.save_file(changed, path)
        assert words in site.refusal(KIND, folder, *USUAL)
    for each in folder.glob("tokenizer*"):
        each.unlink()
    assert "save the trained tokenizer" in site.refusal(KIND, folder, *USUAL)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "OTHER"}))
    assert "not a peft configuration" in site.refusal(KIND, folder, *USUAL)
