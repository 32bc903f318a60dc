"""Without a KL penalty there is no reference, and rows without a gradient skip the model."""

from collections import Counter
from pathlib import Path

import pytest
from torch.testing import assert_close

import jobs
import onetrunk
import together
from driving import budget, count_tokens, network, weights
from onetrunk.extend import GRPO, GRPOConfig
from onetrunk.methods.policy_gradient import PolicyGradient

GROUPS = {"name": "grpo", "rollouts": 12, "samples_per_prompt": 2, "kl": {"coef": 0}}


def half_tied(prompts, completion_ids):
    texts = zip(prompts, completion_ids, strict=True)
    return [float(sum(ids)) / 50 if len(prompt) > 15 else 1.0 for prompt, ids in texts]


class ReadingConfig(GRPOConfig):
    def build(self):
        return Reading(self)


class Reading(GRPO):
    """Reads the reference whatever `kl.coef` is, and adds a term that ties do not cancel."""

    def targets(self, experience):
        targets, figures = super().targets(experience)
        return targets | {"own": experience.reference_logprobs}, figures

    def loss(self, outputs, targets, mask):
        terms = super().loss(outputs, targets, mask)
        return terms._replace(loss=terms.loss + (outputs.logprobs - targets["own"] - 1).square())


def test_a_run_without_a_penalty_has_no_reference_and_logs_no_kl(make_config, capsys):
    config = make_config(method=GROUPS, data={"eval": ["ab"]}, run={"steps": 1, "dir": "run"})
    trainer = onetrunk.Trainer(config)
    forecast = budget(trainer).forecast
    assert network(trainer).reference is None
    assert "reference" not in forecast.phases | forecast.peaks.parts
    line = onetrunk.train(config).metrics[-1]
    assert "eval/entropy" in line and not {"kl", "eval/kl", "seconds/reference"} & line.keys()
    assert " kl " not in "".join(capsys.readouterr())
    assert "KL from the reference" not in Path("run/report.html").read_text()


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize(
    "method",
    [{}, {"name": "rloo"}, {"loss_divisor": "constant"}, {"batch_size": 6, "update_epochs": 2}],
    ids=str,
)
def test_skipping_tied_groups_changes_no_weight(make_trainer, monkeypatch, method):
    def train():
        trainer, read = make_trainer("llama", rewards=[half_tied], **sections), Counter()
        rollouts = trainer.generate()
        count_tokens(trainer.model.model.layers[0].mlp, read, "tokens")
        return trainer.update(rollouts), weights(trainer), read["tokens"]

    # With a group in each batch, some steps move the weights by their moments alone.
    optimizer = {"eps": 1e-3, "weight_decay": 0.1}
    sections = {"method": GROUPS | {"batch_size": 2} | method, "optimizer": optimizer}
    metrics, found, fewer = train()
    monkeypatch.setattr(PolicyGradient, "has_gradient", lambda *_: None)
    whole, expected, every = train()
    assert_close(found, expected, atol=1e-6, rtol=0)
    assert metrics["tied_groups"] == 0.5 and fewer < every
    for name in whole.keys() & {"loss", "policy_loss", "grad_norm", "updates"}:
        assert metrics[name] == pytest.approx(whole[name], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("method", [{"entropy_coef": 0.1}, {"update_kl_target": 9}], ids=str)
def test_no_row_is_skipped_where_it_would_change_the_result(method):
    assert GRPOConfig(**GROUPS | method).build().has_gradient({}) is None


def test_a_users_subclass_keeps_its_reference_and_its_tied_rows(make_trainer):
    method = GROUPS | {"name": ReadingConfig}
    trainer = make_trainer(rewards=[lambda prompts: [1.0] * len(prompts)], method=method)
    metrics = trainer.update()
    assert "kl" in metrics and metrics["grad_norm"] > 0


def test_a_subclass_without_a_reference_refuses_a_penalty():
    class Free(GRPO):
        needs_reference = False

    with pytest.raises(onetrunk.UsageError, match="no reference, so set it to 0"):
        Free(GRPOConfig(name="grpo"))


@pytest.mark.full
def test_a_checkpoint_that_holds_a_reference_resumes_without_one(saved_model, monkeypatch):
    changes = {"method": {"kl": {"coef": 0}}, "run": {"steps": 4, "save_every": 2}}
    config = jobs.job("grpo", saved_model("gpt2"), model={"random_init": True}, **changes)
    with monkeypatch.context() as earlier:
        earlier.setattr(PolicyGradient, "needs_reference", True)
        onetrunk.train(jobs.in_folder(config, "whole"))
        jobs.killed_after(3, config)
    assert any("reference." in name for name in together.state_of("run").tensors["weights"])
    onetrunk.train(config, resume=True)
    assert_close(*(together.saved_weights(f"{run}/model") for run in ("run", "whole")))


@pytest.mark.full
@pytest.mark.parametrize("engine", together.ENGINES)
def test_processes_skip_rows_and_whole_batches_as_one_does(saved_model, engine):
    method = {"kl": {"coef": 0}, "batch_size": 3}
    way = "lora" if engine in ("fsdp", "zero3") else "full"
    config = together.job("grpo", saved_model("llama"), way, method=method, rewards=[half_tied])
    together.assert_as_alone([engine], {"tied": config})
