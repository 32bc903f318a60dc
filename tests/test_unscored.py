"""Samples without a score: in the methods' targets, the update, the log and evaluation."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import onetrunk
import together
from driving import perturb, weights
from jobs import assert_resumes, checkpoints, job, lines
from onetrunk import TrainingError, UsageError, cli
from onetrunk.config.schema import METHODS
from onetrunk.core.types import Scores
from onetrunk.methods.online import Experience
from onetrunk.sampling.rollouts import select_rows
from onetrunk.scoring.evaluation.comparison import Comparison, weighted_win_rate
from onetrunk.scoring.evaluation.config import EvaluationConfig
from onetrunk.scoring.evaluation.result import Best, Evaluation
from onetrunk.scoring.metrics.measurement import Measurement

# Three prompts: one has three scores, one a single score, and one none.
TOTALS = [None, 1, 2, 6, None, None, 5, None, None, None, None, None]
SCORED = tensor([total is not None for total in TOTALS])
GROUPED = {"rollouts": 12, "samples_per_prompt": 4}


def build(name, **options):
    return METHODS[name](name=name, **GROUPED, **options).build()


def experience(totals=TOTALS):
    """Each response has two tokens, and each token is 1 nat from the reference."""
    per_token = tensor([[0.0, total or 0] for total in totals])
    rollouts = SimpleNamespace(
        logprobs=torch.zeros(12, 2),
        mask=torch.ones(12, 2).bool(),
        finished=SCORED,  # so a penalty falls only on samples that must not count
        completion_ids=[[at] for at in (1, 1, *range(2, 12))],
    )
    scores = Scores(per_token, {}, SCORED)
    return Experience(rollouts, scores, -torch.ones(12, 2), torch.full((12, 2), 0.5), 0.0)


def advantages(name, **options):
    return build(name, unfinished_penalty=9, **options).targets(experience())[0]["advantages"]


def whitened(values):
    values = tensor(values)
    return (values - values.mean()) / values.std(correction=0)


def test_grpo_takes_the_mean_and_deviation_of_the_scored():
    expected = tensor([0, -2, -1, 3, *[0] * 8]) / (math.sqrt(14 / 2) + 1e-4)
    assert_close(advantages("grpo")[:, 0], expected)


def test_rloo_leaves_one_out_of_the_scored():
    expected = tensor([0, 1 - 8 / 2, 2 - 7 / 2, 6 - 3 / 2, *[0] * 8])
    assert_close(advantages("rloo", kl={"coef": 0.1})[:, 0], expected)


def test_ppo_whitens_over_the_scored():
    # The last token's advantage is S - 0.1 - 0.5, and the first's is -0.1 + half of that.
    expected = whitened([[0.1, 0.4], [0.6, 1.4], [2.6, 5.4], [2.1, 4.4]])
    assert_close(advantages("ppo", kl={"coef": 0.1}, gae_lambda=0.5)[SCORED], expected)


def test_reinforce_pp_whitens_over_the_scored_and_gives_a_lone_sample_nothing():
    expected = whitened([[0.8, 0.9], [1.8, 1.9], [5.8, 5.9], [4.8, 4.9]])
    assert_close(advantages("reinforce_pp", kl={"coef": 0.1})[SCORED], expected)
    found = advantages("reinforce_pp", kl={"coef": 0.1}, group_baseline=True)
    assert_close(found[1:4], whitened([[-2.2, -2.1], [-1.2, -1.1], [2.8, 2.9]]))
    assert not found[4:].any()


@pytest.mark.parametrize("scaling", ["running", "first_step"])
def test_score_moments_count_only_scores(scaling):
    ppo = build("ppo", score_scaling=scaling)
    ppo.targets(experience())
    expected = {"count": 4, "mean": 3.5, "squared_deviations": 17}
    assert ppo.state_dict()["score_moments"] == pytest.approx(expected)


def test_rft_chooses_among_the_scored():
    # As zeros, the others would be the best, and the first would hide its scored copy.
    totals = [None, -1, -2, -6, None, None, -0.5, *[None] * 5]
    targets, figures = build("rft", first_quantile=0.7, update_epochs=1).targets(experience(totals))
    assert targets["kept"][:, 0].nonzero().flatten().tolist() == [1]
    assert figures == {"kept": 1 / 4}


def test_a_group_is_tied_unless_two_scores_differ():
    config = build("grpo").config
    for totals, tied in ((TOTALS, False), ([total and 0.1 for total in TOTALS], True)):
        rollouts, scores, *_ = experience(totals)
        assert config.tied_groups(scores, rollouts) == [tied, True, True]


def test_a_method_that_ignores_the_flags_still_gets_the_right_group_mean():
    rollouts, scores, *_ = experience()
    shaped = build("grpo", unfinished_penalty=9).config.shaped(scores, rollouts)
    assert shaped.sum(-1).view(3, 4).mean(-1).tolist() == [3, 5, 3.5]


OWN = f"{Path(__file__).parents[1]}/examples/own_method.py:RWRConfig"


@pytest.mark.parametrize(
    "options",
    [
        {"name": "ppo", "entropy_coef": 0.1, "score_scaling": "running", "kl": {"target": 1}},
        pytest.param(
            {"name": "grpo", "entropy_coef": 0.1, "loss_divisor": "constant"},
            marks=pytest.mark.full,
        ),
        *(
            pytest.param({"name": name}, marks=pytest.mark.full)
            for name in ("a2c", "rloo", "reinforce_pp", "rft", OWN)
        ),
    ],
    ids=lambda options: options["name"][-12:],
)
def test_a_step_equals_one_that_never_had_the_unscored_samples(make_trainer, options):
    def trainer_of(group):
        sizes = {"rollouts": 2 * group, "batch_size": 2 * group, "samples_per_prompt": group}
        optimizer = {"eps": 1.0, "lr": 0.1}  # so that a weight moves in proportion to its gradient
        trainer = make_trainer(method=options | sizes, optimizer=optimizer)
        perturb(trainer)
        return trainer

    with_gaps, without = trainer_of(4), trainer_of(3)
    rollouts, scores, kept = (
        with_gaps.generate(),
        [None, 1, 2, 6, 3, -1, None, 0],
        [1, 2, 3, 4, 5, 7],
    )
    found = with_gaps.update(rollouts, scores)
    width = max(len(rollouts.completion_ids[at]) for at in kept)
    expected = without.update(select_rows(rollouts, kept, width), [scores[at] for at in kept])
    assert found.pop("unscored") == 0.25 and expected["grad_norm"] > 0
    for name in expected.keys() - {"entropy", "response_tokens", "truncated"}:
        assert found[name] == pytest.approx(expected[name], abs=1e-5, rel=1e-4), name
    assert_close(weights(with_gaps), weights(without), atol=1e-6, rtol=0)


def test_update_takes_scores_as_a_reward_may_return_them(make_trainer):
    trainer = make_trainer(optimizer={"lr": 0}, method={"update_epochs": 1, "batch_size": 6})
    rollouts = trainer.generate()
    padded = rollouts.mask * torch.arange(6.0)[:, None] / rollouts.mask.sum(-1, keepdim=True)
    ragged = [row[mask] for row, mask in zip(padded, rollouts.mask, strict=True)]
    dense, same = (trainer.update(rollouts, scores) for scores in (padded, ragged))
    whole = trainer.update(rollouts, torch.arange(6))
    assert [each["reward"] for each in (dense, same, whole)] == pytest.approx([2.5] * 3)
    assert dense["grad_norm"] == pytest.approx(same["grad_norm"]) != whole["grad_norm"]
    for wrong, cause in [([1], "1 scores for 6"), ([math.nan] * 6, "NaN"), (padded + 1, "tokens")]:
        with pytest.raises(UsageError, match=f"update.*{cause}"):
            trainer.update(rollouts, wrong)


def test_steps_without_a_score_change_nothing_and_then_stop_the_run(make_config, warnings):
    is_mended, seen = False, []

    def picky(completions, trainer_state):
        seen.append((trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch))
        is_due = is_mended or trainer_state.global_step == 1
        return [len(text) if is_due else None for text in completions]

    config = make_config(
        rewards=[picky],
        data={"train": ["a", "b", "c", "d"], "eval": ["ab"]},
        method={"rollouts": 2, "batch_size": 2, "kl": {"target": 9}},
        generation={"max_new_tokens": 2},
        run={"dir": "run", "steps": 8},
    )
    with pytest.raises(TrainingError, match=r"5 steps in a row.* reward/picky was None for the"):
        onetrunk.train(config)
    first, second, *rest = lines("run/metrics.jsonl")
    assert checkpoints() == [7] and len(rest) == 5
    assert seen[:3] == [(0, 8, 0), (0, 8, 0), (1, 8, 0.5)]
    assert (first["unscored"], first["updates"], first["eval/initial/unscored"]) == (1, 0, 1)
    assert not {"reward", "reward/picky", "kl", "eval/initial/reward"} & first.keys()
    assert second["kl_coef"] == 0.05 and "unscored" not in second
    assert sum("got no score" in message for message in warnings()) == 1
    is_mended = True
    assert "eval/reward" in onetrunk.train(config, resume=True).metrics[-1]
    assert seen[-1] == (8, 8, 4)


def odd_lengths(completion_ids):
    return [sum(ids) % 7 if sum(ids) % 3 else None for ids in completion_ids]


GAPPY = {"rewards": [{"function": f"{__file__}:odd_lengths"}]}


@pytest.mark.full
def test_a_run_with_unscored_samples_and_resampling_resumes_exactly(saved_model):
    method = {"rollouts": 8, "samples_per_prompt": 4, "batch_size": 4, "resample_rounds": 2}
    whole = assert_resumes(job("grpo", saved_model("gpt2"), method=method, **GAPPY))
    assert any("unscored" in line for line in whole.metrics)


@pytest.mark.full
def test_two_processes_leave_out_the_same_samples(saved_model):
    together.assert_as_alone(["ddp"], {"ppo": together.job("ppo", saved_model("gpt2"), **GAPPY)})


def evaluation_of(rewards):
    samples = [{"reward": reward} for reward in rewards]
    return Evaluation({"reward": Measurement.mean(rewards)}, samples, len(rewards))


def test_models_are_compared_on_the_rows_that_both_have_scores_for():
    rewards = [[None, 1, 2, 9, 4], [7, 2, 3, None, 5], [None] * 5]
    report = Comparison(list("abc"), list(map(evaluation_of, rewards)), None).report()
    first, second, third = json.loads(json.dumps(report, allow_nan=False))["models"]
    assert [each["metrics"]["reward"]["value"] for each in (first, second)] == [4, 4.25]
    assert second["against_first"]["reward"]["value"] == pytest.approx(1)
    assert second["against_first"]["reward"]["interval"] == pytest.approx([1, 1])
    assert second["against_first"]["win_rate"]["value"] == 1
    assert third["metrics"] == third["against_first"] == {}


def test_a_reference_is_beaten_by_the_rewards_that_scored_both():
    ours = {"a": [1, None, None, 1], "b": [None, 0, 5, 1]}
    theirs = {"a": [0, 9, 1, 0], "b": [9, 0, None, 2]}
    assert weighted_win_rate(ours, theirs, {"a": 1, "b": 2}).per_sample == [1, 0.5, None, 0]


def test_an_evaluation_without_a_score_is_never_the_best():
    best, empty = Best(EvaluationConfig(), ["reward"]), evaluation_of([None])
    best.consider(empty, 1)
    best.consider(evaluation_of([-3]), 2)
    best.consider(Evaluation.logged_in({"eval/unscored": 1.0} | empty.metrics), 3)
    assert best.step == 2


def first_only(prompts, trainer_state):
    return [trainer_state.global_step if prompt == "a" else None for prompt in prompts]


@pytest.mark.full
def test_a_run_and_eval_show_rows_without_a_score(make_config, capsys):
    rows = [{"prompt": prompt, "completion": " b"} for prompt in "ab"]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data, run = {"train": ["a"], "eval": rows}, {"dir": "run", "steps": 2}
    onetrunk.train(make_config(rewards=[f"{__file__}:first_only"], data=data, run=run))
    assert [line["reward"] for line in lines("run/samples.jsonl")[-2:]] == [2, None]
    capsys.readouterr()
    cli.main(["eval", "run", "--data", "rows.jsonl", "--json"])
    (model,) = json.loads(capsys.readouterr().out)["models"]
    found = [model["metrics"][name]["value"] for name in ("reward", "unscored", "win_rate")]
    assert found == [2, 0.5, 0.5]
