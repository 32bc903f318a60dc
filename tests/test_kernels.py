"""The faster operations give the model's own values and gradients."""

import pytest
import torch
from torch.testing import assert_close

import plain
import tiny
from driving import first_update, perturb
from onetrunk.core.ops.batching import attention_mask, length_mask
from onetrunk.core.types import Sequences
from onetrunk.model.network.anatomy import examine
from onetrunk.model.network.language_model import FastPaths, LanguageModel
from onetrunk.model.network.network import Network
from onetrunk.model.patches import attention
from onetrunk.model.patches.modules import use_fast_modules
from onetrunk.model.patches.output_layer import InPlaceSums, OutputLayer
from onetrunk.model.patches.reroute import blocks_in, checkpoint_blocks

pytestmark = pytest.mark.rotated


@pytest.mark.parametrize("trains_head", [True, False])
def test_a_model_is_unchanged_by_them(trains_head):
    own, fast = (tiny.model("gpt2", vocab_size=9001) for _ in range(2))
    use_fast_modules(fast)
    assert isinstance(fast.transformer.h[0].mlp.act, torch.nn.GELU)
    assert isinstance(fast.lm_head, OutputLayer)
    ids, results = torch.randint(9001, (2, 7)), []
    for model in (own, fast):
        model.lm_head.requires_grad_(trains_head)
        output = model(ids, labels=ids)
        output.loss.backward()
        results.append((output.logits, {name: p.grad for name, p in model.named_parameters()}))
    assert_close(*results)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "gptj", "llama", "opt", "bloom", "mixtral", "t5"])
@pytest.mark.parametrize("prompt_tokens", [5, 20])  # the first that is read is in either half
def test_trimming_and_summing_in_place_give_the_plain_gradient(
    family, checkpointing, prompt_tokens, monkeypatch
):
    monkeypatch.setattr(attention, "_WORTH_HALVING", range(4, 100))
    own, fast = (tiny.model(family) for _ in range(2))
    use_fast_modules(fast)
    model = LanguageModel(
        fast, examine(fast), FastPaths(chunked_head=True, trimmed_last_block=True)
    )
    sums, generator = (
        InPlaceSums(Network(model, None, None, None)),
        torch.Generator().manual_seed(0),
    )

    def ids(count):
        return torch.randint(tiny.VOCABULARY, (count,), generator=generator).tolist()

    for _ in range(2):  # the second pass finds a sum to add to
        prompts, responses = [[*ids(prompt_tokens), tiny.PAD], ids(24)], [ids(6), ids(3)]
        sequences = Sequences(prompts, responses, length_mask([6, 3], model.device))
        with sums.in_use(), checkpoint_blocks(blocks_in(fast) if checkpointing else ()):
            found = model.logits(model.response_states(sequences))
        rows = zip(prompts, responses, strict=True)
        expected = torch.cat([plain.forward(own, *row)[0] for row in rows])
        assert_close(found, expected, atol=1e-4, rtol=1e-4)
        for logits in (found, expected):
            logits.logsumexp(-1).sum().backward()
    for ours, theirs in zip(fast.parameters(), own.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("lengths", [[3, 3], [3, 1]])
def test_a_mask_answers_for_its_values(lengths):
    mask, values = (
        attention_mask(lengths, torch.device("cpu")),
        torch.tensor(lengths)[:, None] > torch.arange(3),
    )
    for own in (mask, mask.to(dtype=torch.bool)):
        assert (own.sum(), own.all()) == (values.sum().item(), values.all().item())
        assert own.sum(-1).tolist() == lengths and own[:, :1].all() and own[1:].sum() == lengths[1]


def test_the_norm_of_a_large_gradient_is_accurate(make_trainer, saved_model):
    trainer = make_trainer(model={"name": saved_model("gpt2", vocab_size=500_000)})
    table = trainer.model.get_input_embeddings().weight
    table.grad = torch.randn(table.shape, generator=torch.Generator().manual_seed(0))
    expected = table.grad.double().norm().item()
    assert trainer._training.runner.engine.step(0.0) == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_a_head_in_chunks_gives_the_whole_heads_gradient(make_trainer, family, way):
    sections = {
        "generation": {"temperature": 0.8, "top_k": 20},
        "optimizer": {"lr": 0, "max_grad_norm": None},
    }
    gradients = []
    for head_tokens in (3, 1000):
        trainer = make_trainer(family, way, memory={"head_tokens": head_tokens}, **sections)
        perturb(trainer)
        gradients.append(first_update(trainer)[1])
    assert_close(*gradients, atol=1e-5, rtol=1e-3)
    assert max(own.abs().max() for name, own in gradients[0].items() if "policy" in name) > 1e-3
