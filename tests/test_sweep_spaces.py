"""Space files, the trials that they give, and the keys that their values reach."""

import math
from collections import Counter
from functools import reduce
from pathlib import Path
from statistics import fmean, median

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from onetrunk import UsageError
from onetrunk.compat import trlx
from onetrunk.config.importers.trlx.sweep import KEYS
from onetrunk.training.sweep.configs import Configs
from onetrunk.training.sweep.search import Outcome, propose
from onetrunk.training.sweep.space import Uniform
from onetrunk.training.sweep.space_file import read_space

JOB = {
    "model": "them/base",
    "data": {"train": "rows.jsonl"},
    "method": {"name": "ppo", "rollouts": 32, "batch_size": 8},
    "rewards": ["rougeL"],
}
FILLED = ("data.train=rows.jsonl", "rewards.0.metric=rougeL")
QUANTILES = [(at + 0.5) / 600 for at in range(600)]


def space_of(text, file="space.yaml"):
    Path(file).write_text(text if isinstance(text, str) else yaml.safe_dump(text, sort_keys=False))
    return read_space(Path(file))


def trlx_space(parameters, **tune):
    entries = {key: {"strategy": kind, "values": v} for key, (kind, v) in parameters.items()}
    return space_of({"tune_config": tune, **entries})


def configs_of(space, config=JOB, flags=()):
    Path("job.yaml").write_text(yaml.safe_dump(config))
    return Configs("job.yaml", flags, space)


def trials_of(space, gain=lambda _: 0, outcomes=()):
    outcomes = list(outcomes)
    while (point := propose(space, outcomes)) is not None:
        outcomes.append(Outcome(point, gain(space.values_at(point))))
    return outcomes


def values_of(space, **options):
    return [tuple(space.values_at(one.point).values()) for one in trials_of(space, **options)]


@pytest.mark.parametrize(
    ("strategy", "numbers", "quartiles"),
    [
        ("uniform", [2, 10], [4, 6, 8]),
        ("loguniform", [1e-6, 1e-2], [1e-5, 1e-4, 1e-3]),
        ("loguniform", [1, 16, 2], [2, 4, 8]),
        ("quniform", [0.1, 0.7, 0.1], [0.2, 0.4, 0.6]),
        ("qloguniform", [0.1, 4, 0.1, 10], [0.2, 0.4, 1.4]),  # 0.05 * 81 ** q, rounded
        ("randn", [1, 2], [-0.34898, 1, 2.34898]),
        ("qrandn", [1, 2, 0.5], [-0.5, 1, 2.5]),
        ("qlograndint", [2, 80, 2, 10], [4, 8, 28]),
    ],
)
def test_each_strategy_has_its_quartiles(strategy, numbers, quartiles):
    distribution = trlx_space({"a": (strategy, numbers)}).parameters["a"]
    # A hair off, since some lie on the very border between two steps.
    found = [distribution.at(q) for q in (0.25 + 1e-9, 0.5 - 1e-9, 0.75 + 1e-9)]
    assert found == pytest.approx(quartiles, rel=1e-5)


@pytest.mark.parametrize(
    ("strategy", "numbers", "counts"),
    [
        ("randint", [1, 4], {1: 200, 2: 200, 3: 200}),
        ("qrandint", [3, 16, 8], {8: 300, 16: 300}),
        ("lograndint", [1, 3, 10], {1: 410, 2: 190}),  # log 3 : log 5/3
        ("choice", [1, 2, 5], {1: 200, 2: 200, 5: 200}),
    ],
)
def test_whole_numbers_have_the_ends_that_ray_gives_them(strategy, numbers, counts):
    drawn = list(map(trlx_space({"a": (strategy, numbers)}).parameters["a"].at, QUANTILES))
    assert Counter(drawn) == counts and set(map(type, drawn)) == {int}


@given(st.floats(1e-9, 1e3), st.floats(1, 1e4), st.floats(0, 1), st.booleans(), st.booleans())
def test_a_draw_stays_in_its_range(low, ratio, quantile, is_log, has_step):
    value = Uniform(low, low * ratio, low if has_step else None, is_log).at(quantile)
    assert low * (1 - 1e-9) <= value <= low * ratio * (1 + 1e-9)


def test_a_grid_has_each_combination_once():
    space = space_of("parameters: {a: [1e-5, 2, 2], b: [x, null]}")
    assert values_of(space) == [(1e-5, "x"), (1e-5, None), (2, "x"), (2, None)]


def test_each_draw_meets_every_value_of_a_grid():
    found = values_of(trlx_space({"a": ("grid", [1, 2]), "b": ("uniform", [0, 1])}, num_samples=3))
    assert [a for a, _ in found] == [1, 2] * 3
    assert list(Counter(b for _, b in found).values()) == [2, 2, 2]


def test_draws_follow_the_seed_and_more_trials_keep_the_first():
    text = "{{trials: {}, seed: {}, parameters: {{a: {{uniform: [0, 1]}}, b: [1, 2]}}}}"
    few, more, other = (values_of(space_of(text.format(*n))) for n in ((3, 0), (5, 0), (3, 1)))
    assert more[:3] == few != other and len(more) == 5


def test_a_small_space_is_used_up_without_a_repeat():
    assert sorted(values_of(space_of("{trials: 9, parameters: {a: [1, 2, 3]}}"))) == [
        (1,),
        (2,),
        (3,),
    ]


def test_optuna_closes_in_avoids_failures_and_goes_on_as_if_unbroken():
    def gain(values):
        return None if values["b"] == "fails" else -abs(math.log10(values["a"]) + 5)

    parameters = {"a": {"loguniform": [1e-8, 1]}, "b": ["fails", "works"]}
    space = space_of({"search": "optuna", "trials": 30, "parameters": parameters})
    whole = trials_of(space, gain)
    late = [one.gain for one in whole[15:] if one.gain is not None]
    assert len(late) >= 11 and median(late) > -1  # random draws would give 7.5 and -2
    assert fmean(late) > -2
    assert trials_of(space, gain, whole[:27]) == whole


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[1, 2]", "should hold `parameters`"),
        ("optimizer.lr: [1, 2]", "Put it under `parameters`"),
        ("{trails: 3, parameters: {a: [1]}}", "Did you mean 'trials'"),
        ("{search: grid, trials: 3, parameters: {a: [1]}}", "a grid tries every combination"),
        ("{search: random, parameters: {a: [1]}}", "trials: this key is required"),
        ("parameters: {}", "no key to vary"),
        ("parameters: {a: []}", "at least one value"),
        ("parameters: {a: [.nan]}", "finite numbers"),
        ("parameters: {optimizer: {lr: [1]}}", "the whole key with dots"),
        ("parameters: {a: {uniform: [0, 1]}}", "set `search: random`"),
        ("parameters: {run.dir: [a]}", "its own folder"),
        ("parameters: {rewards.0.args.api_key: [abc]}", "looks like a secret"),
        ("parameters: {model.load_kwargs.token: [abc]}", "looks like a secret"),
        ("{trials: 2, parameters: {a: {uniform: [1, 0]}}}", "lower end comes first"),
        ("{trials: 2, parameters: {a: {uniform: [0,1, 0,5]}}}", "takes two numbers"),
        ("{trials: 2, parameters: {a: {loguniform: [0, 1]}}}", "start above 0"),
        ("{trials: 2, parameters: {a: {uniform: [1, 3], step: 4}}}", "no multiple"),
        ("{trials: 2, search: optuna, parameters: {a: {grid: [1, 3]}}}", "make this grid a choice"),
        ("{tune_config: {time_budget_s: 9}}", "time_budget_s"),
        ("{tune_config: {num_samples: -1}}", "at least 1"),
        ("{tune_config: {metric: reward/mean@beta=1}}", "one way of decoding"),
        ("{tune_config: {}, a: {strategy: unifrom, values: [0, 1]}}", "Did you mean 'uniform'"),
        ("{tune_config: {}, a: {strategy: quniform, values: [0, 1]}}", "low, high, step"),
    ],
)
def test_a_fault_in_the_file_is_named(text, cause):
    with pytest.raises(UsageError, match=rf"^space\.yaml.*{cause}"):
        space_of(text)


def test_an_early_file_of_trlx_is_read_and_what_is_not_honoured_is_said():
    tune = {"search_alg": "bohb", "scheduler": "hyperband", "max_concurrent_trials": 4, "odd": 1}
    parameters = {"lr_init": ("loguniform", [1e-5, 1]), "tau": ("uniform", [0, 1])}
    space = trlx_space(parameters, metric="mean_reward", mode="min", **tune)
    assert list(space.parameters) == ["optimizer.kwargs.lr", "method.tau"]
    assert (space.search, space.metric, space.is_highest) == ("optuna", "reward", False)
    assert [note.partition(":")[0] for note in space.notes] == [f"tune_config.{k}" for k in tune]


@pytest.mark.parametrize(
    ("parameters", "flags", "cause"),
    [
        ("optimizer.rl: [1, 2]", (), "optimizer.rl: unknown key"),
        ("method.expectile: [0.5]", (), "ppo does not take this key"),
        ("optimizer.lr: [1e-4, -1]", (), "no trial can have optimizer.lr=-1"),
        ("method.gamma: {uniform: [0.5, 2]}", (), "no trial can have method.gamma=1.99"),
        ("method.update_epochs: {uniform: [1, 4]}", (), "valid integer"),
        ("data.system: [yes, no]", (), "data.system"),
        ("optimizer.lr: [1, 2]", ("optimizer.lr=3",), "sets this in every trial"),
        ("optimizer.lr: [1, 2]", ("run.dir=here",), "--dir"),
    ],
)
def test_a_value_that_no_trial_could_have_is_refused(parameters, flags, cause):
    with pytest.raises(UsageError, match=cause):
        configs_of(space_of(f"trials: 2\nparameters:\n  {parameters}"), flags=flags).check()


def test_a_value_needs_only_one_combination_that_is_valid():
    space = space_of("parameters: {method.batch_size: [64, 8], method.rollouts: [8, 64]}")
    assert space.values_at(configs_of(space).check()[0])["method.rollouts"] == 64


def test_each_path_is_relative_to_where_it_was_written():
    Path("spaces").mkdir()
    space = space_of("parameters: {data.eval: [held.jsonl]}", "spaces/space.yaml")
    configs = configs_of(space, flags=["rewards.0=mine.py:score"])
    sections = configs.build(space.values_at([0])).sections
    assert sections["data"]["eval"] == str(Path("spaces/held.jsonl").absolute())
    assert sections["data"]["train"] == str(Path("rows.jsonl").absolute())
    assert sections["rewards"] == [str(Path("mine.py:score").absolute())]


def trlx_config(method):
    config = (trlx.default_ilql_config if method == "ilql" else trlx.default_ppo_config)().to_dict()
    if method == "rft":
        config["method"] = {"name": "RFTConfig", "gen_kwargs": {"do_sample": True}}
    if method == "lora":
        config["model"]["peft_config"] = {"peft_type": "LORA"}
    config["optimizer"]["kwargs"]["betas"] = [0.9, 0.95]
    config["tokenizer"]["tokenizer_path"] = "them/words"
    return config


VALUES = {
    "ppo": {
        "model.model_path": "them/other",
        "model.num_layers_unfrozen": -1,
        "tokenizer.tokenizer_path": "them/tokens",
        "optimizer.name": "adamw_8bit_bnb",
        "optimizer.kwargs.betas": [0.5, 0.6],
        **{
            f"optimizer.kwargs.{k}": n / 100 for n, k in enumerate(("lr", "eps", "weight_decay"), 1)
        },
        **{"train.batch_size": 4, "train.seed": 7, "train.epochs": 50, "train.total_steps": 70},
        **{"train.eval_interval": 30, "train.checkpoint_interval": 45},
        **{"method.num_rollouts": 20, "method.ppo_epochs": 3, "method.scale_reward": "ref"},
        **{"method.init_kl_coef": 0.11, "method.target": 5, "method.gamma": 0.12},
        **{"method.lam": 0.13, "method.cliprange": 0.14, "method.cliprange_value": 0.15},
        **{"method.vf_coef": 0.16, "method.cliprange_reward": 0},
        **{"method.gen_kwargs.max_new_tokens": 40, "method.gen_kwargs.min_new_tokens": 2},
        **{"method.gen_kwargs.temperature": 0.5, "method.gen_kwargs.top_p": 0.8},
    },
    "ilql": {
        **{"method.tau": 0.11, "method.cql_scale": 0.12, "method.awac_scale": 0.13},
        **{"method.beta": 0.14, "method.alpha": 0.15, "method.steps_for_target_q_sync": 3},
        **{"method.gen_kwargs.beta": 4, "method.gen_kwargs.top_k": 0, "train.epochs": 3},
    },
    "rft": {"method.start_percentile": 0.1, "method.end_percentile": 0.2},
    "lora": {
        **{"model.peft_config.r": 3, "model.peft_config.lora_alpha": 5},
        "model.peft_config.target_modules": ["c_attn"],
    },
}
# The conversion also derives the rollouts and the steps from these.
RFT_SIZES = {"method.n_generations_per_prompt": 8, "method.n_improve_steps": 3}


def test_every_key_of_trlx_is_compared():
    assert reduce(dict.__or__, VALUES.values()).keys() | RFT_SIZES.keys() == set(KEYS)


@pytest.mark.parametrize("method", VALUES)
def test_a_key_of_trlx_has_one_effect_before_and_after_the_conversion(method):
    values = VALUES[method] | (RFT_SIZES if method == "rft" else {})
    space = trlx_space({key: ("choice", [value]) for key, value in values.items()})
    theirs = configs_of(space, trlx_config(method), FILLED[: 1 if method == "ilql" else 2])
    unchanged, expected = theirs.build({}), theirs.build(values).config
    found = configs_of(space, unchanged.sections).build(values).config
    if method == "rft":
        found, expected = (c.method.model_copy(update={"rollouts": 0}) for c in (found, expected))
    assert found == expected != unchanged.config
    if method == "ppo":  # 15 optimizer steps in each
        assert (found.run.steps, found.run.eval_every, found.run.save_every) == (5, 2, 3)


@pytest.mark.parametrize("is_trlx", [True, False])
def test_a_key_without_an_effect_is_said_or_if_it_varies_refused(is_trlx):
    def check(parameters):
        config = (trlx_config("ppo"), FILLED) if is_trlx else ()
        return configs_of(trlx_space(parameters), *config).check()[1]

    notes = check({"train.save_best": ("choice", [False]), "method.gae_lambda": ("grid", [0, 1])})
    assert any(note.startswith("train.save_best: left out") for note in notes)
    for key in ("method.chunk_size", "method.init_kl_coeff"):
        with pytest.raises(UsageError, match=f"the values of {key} all give the same run.*{key}: "):
            check({key: ("choice", [1, 2])})


def test_a_flag_is_not_overruled_by_a_key_of_trlx():
    space = trlx_space({"train.total_steps": ("choice", [1000])})
    with pytest.raises(UsageError, match=r"--run\.steps: .* sets this in every trial"):
        configs_of(space, flags=["run.steps=5"])
