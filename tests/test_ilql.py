"""ILQL: its losses, its targets, guided decoding, and its rows."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.testing import assert_close

import onetrunk
import plain
import tiny
from driving import VocabularyRows, first_update, network, perturb, weights
from onetrunk import Trainer, UsageError, cli
from onetrunk.core.types import ActionValues, Prompt, Text
from onetrunk.methods.ilql import ILQL, ILQLConfig
from onetrunk.sampling.base import Request
from onetrunk.sampling.local import LocalSampler

pytestmark = pytest.mark.rotated

NAN = math.nan
GREEDY = {"max_new_tokens": 5, "temperature": 0}


def test_the_losses_and_gradients_match_a_hand_calculation():
    options = {"gamma": 0.5, "expectile": 0.75, "cql_coef": 0.1, "awac_coef": 2, "awac_beta": 3}
    rows = [{"prompt": "", "completion": "", "reward": reward} for reward in (7, 3)]
    method, mask = ILQL(ILQLConfig(name="ilql", **options), rows), tensor([[1, 1], [1, 0]]).bool()
    found = ActionValues(
        logprobs=tensor([[-1.0, -2.0], [-3.0, 0.0]], requires_grad=True),
        values=tensor([[0.0, 0.4], [0.5, NAN]], requires_grad=True),
        target_q=tensor([[0.2, 0.0], [0.5, 0.0]]),
        q=tensor([[[0.0, 1.2], [0.5, 1.0]], [[1.0, -2.0], [0.0, 0.0]]], requires_grad=True),
        q_logprobs=tensor([[[-1.0, -2.0], [-3.0, -4.0]], [[-5.0, -6.0], [0.0, 0.0]]]),
    )
    model = SimpleNamespace(device="cpu", action_values=lambda _: (found, mask))
    targets = method.targets(model, [], rows)
    terms = method.terms(model, [], targets)

    assert targets["returns"].tolist() == [1, -1]
    # Q aims at 0.2, 1 | -1, and the advantages are 0.2, -0.4 | 0.
    q, value = tensor([1.04, 0.25, 5.0]), tensor([0.75 * 0.04, 0.25 * 0.16, 0])
    cql, weight = tensor([3.0, 7.0, 11.0]), tensor([0.6, -1.2, 0]).exp()
    assert_close(terms.loss[mask], q + value + 0.1 * cql + 2 * weight * tensor([1, 2, 3]))
    terms.loss[mask].sum().backward()
    assert_close(found.values.grad[mask], tensor([-0.3, 0.2, 0]))  # from the value loss alone
    assert_close(found.q.grad[mask], tensor([[-0.4, 2], [-1, 0], [4, -2]]))
    assert_close(found.logprobs.grad[mask], -2 * weight)


def through(head, hidden):
    features = head.features[1](F.layer_norm(hidden, hidden.shape[-1:])).relu()
    return F.linear(features, head.output.weight, head.output.bias)


def trained_a_little(config):
    trainer = Trainer(config)
    for _ in range(2):  # so that heads and targets all differ
        perturb(trainer, 0.1)
        trainer._training.runner.sync_q_targets(0.5)
    return trainer


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "t5"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_the_gradient_is_that_of_the_plain_loss(make_offline, family, way):
    sections = {
        "data": {"train": tiny.PAIRS},
        "method": {"awac_beta": 0.5},
        "optimizer": {"lr": 0, "max_grad_norm": None},
        "memory": {"micro_batch_tokens": 70, "head_tokens": 4, "share_prompts": True},
    }
    trainer, losses = trained_a_little(make_offline("ilql", family, way, **sections)), []
    heads = network(trainer).q_heads
    for pair in trainer._training._examples:
        for (prompt, response, _), reward in zip(pair, (1, -1), strict=True):
            logits, hidden = plain.forward(trainer.model, prompt, response)
            first, second, *lagging = (
                through(head, hidden)
                for head in (heads.first, heads.second, heads.first_target, heads.second_target)
            )
            value, tokens = through(heads.value, hidden)[:, 0], tensor(response)
            aim = tensor([*(0.99 * value[1:]).tolist(), reward])
            u = plain.chosen(torch.minimum(*lagging), response).detach() - value
            loss = (0.7 - (u < 0).float()).abs() * u**2
            loss += (0.5 * u.detach()).exp() * F.cross_entropy(logits, tokens, reduction="none")
            for q in (first, second):
                loss += (plain.chosen(q, response) - aim) ** 2
                loss += 0.1 * F.cross_entropy(q, tokens, reduction="none")
            losses.append(loss)
    trainable = {n: p for n, p in network(trainer).named_parameters() if p.requires_grad}
    expected = torch.autograd.grad(torch.cat(losses).mean(), list(trainable.values()))
    found = first_update(trainer)[1]
    assert_close(found, dict(zip(trainable, expected, strict=True)), atol=1e-4, rtol=1e-3)


def test_targets_move_on_schedule_and_in_the_middle_of_an_epoch(make_offline):
    method = {"batch_size": 1, "target_sync_every": 3, "target_rate": 0.25}
    trainer = Trainer(make_offline("ilql", method=method))
    for step in range(1, 8):
        before = weights(trainer)
        trainer.update()
        after = weights(trainer)
        for name in (name for name in after if "_target." in name):
            rate, live = 0.25 * (step % 3 == 0), after[name.replace("_target", "")]
            assert_close(after[name], rate * live + (1 - rate) * before[name])
    assert after["q_heads.second_target.output.weight"].abs().max() > 1e-3


def test_the_vocabulary_wide_heads_run_in_chunks(make_offline, saved_model):
    def peak(head_tokens):
        model = {"name": saved_model("gpt2", vocab_size=VocabularyRows.WIDE)}
        trainer = Trainer(make_offline("ilql", model=model, memory={"head_tokens": head_tokens}))
        with VocabularyRows() as rows:
            trainer.update()
        return rows.peak

    assert peak(4) <= 12 * 4 + 20  # the biases and their optimizer state are rows too
    assert peak(1000) > 3 * 40


def guided(trainer, prompt, response, guidance):
    heads = network(trainer).q_heads
    logits, hidden = plain.forward(trainer.model, prompt, response)
    q = torch.minimum(through(heads.first_target, hidden), through(heads.second_target, hidden))
    return logits.log_softmax(-1) + guidance * (q - through(heads.value, hidden))


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("guidance", [0, 3])
def test_decoding_samples_from_the_guided_distribution(make_offline, family, guidance):
    generation = {"guidance": guidance, "temperature": 0.7, "top_k": 6, "max_new_tokens": 5}
    trainer = trained_a_little(make_offline("ilql", family, generation=generation))
    prompts = [Prompt({"prompt": p}, tiny.ids_of(p)) for p in tiny.PROMPTS]
    sampler = LocalSampler(trainer._training.runner, trainer.config.generation)
    rollouts = sampler.sample([Request(prompt.ids, key) for key, prompt in enumerate(prompts)])
    for prompt, response, found in zip(prompts, rollouts.responses, rollouts.logprobs, strict=True):
        z = guided(trainer, prompt.ids, response, guidance)
        z = z.masked_fill(z < z.topk(6).values[:, -1:], -math.inf) / 0.7
        expected = plain.chosen(z.log_softmax(-1), response)
        assert_close(found[: len(response)], expected, atol=1e-4, rtol=0)


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("way", ["full", "lora"])
def test_generate_and_eval_are_guided_as_the_runs_evaluation_was(make_offline, capsys, way):
    def answers(*arguments):
        capsys.readouterr()
        cli.main(["generate", *map(str, arguments[:1]), *tiny.PROMPTS, *arguments[1:]])
        return capsys.readouterr().out

    sections = {
        "data": {"eval": tiny.PROMPTS},
        "generation": GREEDY | {"guidance": 20},
        "method": {"target_sync_every": 1},
        "run": {"steps": 4, "dir": "run"},
    }
    config = make_offline("ilql", way=way, rewards=["jobs:noisy_vowels"], **sections)
    onetrunk.train(config)
    samples = [json.loads(line) for line in Path("run/samples.jsonl").read_text().splitlines()]
    expected = [sample["completion"] for sample in samples[-6:]]

    said = answers("run")
    assert all(text.strip() in said for text in expected)
    assert answers("run", "--checkpoint", "4") == said != answers("run", "--generation.guidance=0")
    cli.main(["export", "run", "out", "--merge"])
    flags = [f"--generation.{key}={value}" for key, value in sections["generation"].items()]
    assert answers("out", *flags) == said

    Path("prompts.txt").write_text("\n".join(tiny.PROMPTS))
    base = config["model"]["name"]
    cli.main(["eval", base, "run", "--data", "prompts.txt", "--samples", "compared.json"])
    compared = Path("compared.json").read_text()
    assert all(json.dumps(text) in compared for text in expected)
    with pytest.raises(SystemExit):
        answers(base, "--generation.guidance=2")
    assert "only ilql's models have" in capsys.readouterr().err


def test_a_new_run_goes_on_from_the_saved_heads(make_offline):
    first = trained_a_little(make_offline("ilql"))
    second = Trainer(make_offline("ilql", model={"name": str(first.save("saved"))}))
    assert_close(weights(second), weights(first), atol=0, rtol=0)


def test_the_heads_are_loaded_with_the_weights_and_only_then(make_offline):
    first = trained_a_little(make_offline("ilql"))
    first.save("repository/inner")
    model = {"name": "repository", "load_kwargs": {"subfolder": "inner"}}
    assert_close(weights(Trainer(make_offline("ilql", model=model))), weights(first))
    fresh = Trainer(make_offline("ilql", model={"name": "repository/inner", "random_init": True}))
    assert not network(fresh).q_heads.first.output.weight.any()


def test_a_chats_reward_is_for_its_last_reply(make_offline):
    roles = ["user", "assistant"] * 2
    chat = [{"role": role, "content": text} for role, text in zip(roles, "abcd", strict=True)]
    rows = [
        {"messages": chat, "reward": 0},
        {"prompt": chat[:1], "completion": chat[1:], "reward": 1},
        {"prompt": "a", "messages": chat, "reward": 2},
        {"prompt": chat[:3], "completion": "d", "reward": 3},
    ]
    config = make_offline("ilql", model={"tokenizer": tiny.chat_tokenizer()}, data={"train": rows})
    *others, last = Trainer(config)._training._examples
    assert others == [last] * 3 and last[0].response == [*tiny.ids_of("d"), tiny.EOS]


def test_a_named_reward_column_is_not_ignored_for_a_pair(make_offline):
    data = {"train": [tiny.PAIRS[0] | {"score": 3}], "columns": {"reward": "score"}}
    with pytest.raises(UsageError, match="does not apply to a pair"):
        Trainer(make_offline("ilql", data=data))


def test_the_best_model_can_be_chosen_by_one_of_the_losses(make_offline):
    sections = {"data": {"eval": tiny.REWARDED}, "evaluation": {"best": "q_loss"}}
    trainer = Trainer(make_offline("ilql", **sections))
    assert trainer._training.best._sign == -1 and "eval/q_loss" in trainer.evaluate().metrics


def test_rows_of_every_shape_keep_their_own_reward(make_offline):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [
        {"prompt": "a", "completion": "b", "score": "2.5"},
        {"text": " ", "score": 100},  # dropped
        {"text": "cd", "score": True},
        {"messages": chat, "score": -0.5},
        {"prompt": "a", "completion": "", "score": 1},
    ]
    trainer = Trainer(make_offline("ilql", data={"train": rows, "columns": {"reward": "score"}}))
    training, (c, d) = trainer._training, tiny.ids_of("cd")
    assert training._examples[1] == [Text([tiny.BOS], [c, d, tiny.EOS], [])]
    assert training._examples[3][0].response == [tiny.EOS]
    seen, targets = [], training._method.targets
    training._method.targets = lambda *args: seen.append((args[1], targets(*args))) or seen[0][1]
    trainer.update()
    ((batch, found),) = seen
    expected = [[1.5, 0, -1.5, 0][list(training._examples).index(own)] for own in batch]
    assert_close(found["returns"], tensor(expected) / math.sqrt(4.5 / 4))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "no column 'reward'. .* data.columns.reward"),
        ({"prompt": "a", "completion": "b", "reward": None}, "'reward' is null"),
        ({"prompt": "a", "completion": "b", "reward": NAN}, "should be a finite number"),
        ({"prompt": "a", "completion": "b", "reward": "good"}, "but is 'good'"),
        ({"prompt": "a", "completion": "b", "reward": [1]}, "should be a finite number"),
        ({"prompt": "a", "reward": 1}, "no column 'completion'"),
        ({"prompt": "a", "chosen": "b"}, "no column 'rejected'"),
        ("a text", "needs a text and its reward"),
        ({"prompt": "a", "completion": "c", "reward": 1}, "every row has the reward 1"),
    ],
)
def test_a_row_without_a_usable_reward_is_refused(make_offline, row, message):
    rows = [{"prompt": "a", "completion": "b", "reward": 1}, row]
    with pytest.raises(UsageError, match=message):
        Trainer(make_offline("ilql", data={"train": rows}))
