"""Reading configs, and changing them from the command line."""

from pathlib import Path

import pytest
import yaml

from onetrunk import UsageError, recipes
from onetrunk.config.load import load_config

MINIMAL = {
    "model": {"name": "some/model"},
    "data": {"train": "rows.jsonl"},
    "method": {"name": "ppo"},
    "rewards": [{"function": "mine.py:f"}],
}


def flat(value, path=()):
    if isinstance(value, dict) and value:
        return {k: v for key in value for k, v in flat(value[key], (*path, key)).items()}
    return {".".join(path): value}


@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ("--optimizer.lr 1e-5", {"optimizer.lr": 1e-5}),
        ("--method.kl.target=6", {"method.kl.target": 6}),
        ("--generation.top-k 5 --run.seed 3", {"generation.top_k": 5, "run.seed": 3}),
        ("--model.top_layers null", {"model.top_layers": None}),
        ("--data.template {prompt}", {"data.template": "{prompt}"}),
        ("--model.revision 007", {"model.revision": "007"}),
        ("--run.dir ~/x", {"run.dir": Path.home() / "x"}),
        ("--run.dir 2024", {"run.dir": Path("2024")}),
        ("--generation.stop [a,b]", {"generation.stop": ["a", "b"]}),
        ("--generation.stop.0 no", {"generation.stop": ["no"]}),
        ("--memory.cache_frozen false", {"memory.cache_frozen": False}),
    ],
)
def test_an_override_changes_its_own_key_only(flags, changed):
    before = flat(load_config("sentiment").model_dump())
    assert flat(load_config("sentiment", flags.split()).model_dump()) == before | changed


def test_an_override_reaches_into_a_list():
    (before,) = load_config("sentiment").rewards
    flags = ["--rewards.0.weight", "-1", "--rewards.1.function", "mine.py:f"]
    first, second = load_config("sentiment", flags).rewards
    assert first == before.model_copy(update={"weight": -1})
    assert second.function == str(Path("mine.py:f").absolute())


def test_paths_follow_the_file_but_run_dir_and_flags_follow_the_working_directory():
    Path("job/weights").mkdir(parents=True)
    sections = {**MINIMAL, "model": {"name": "weights"}, "run": {"dir": "out"}}
    Path("job/config.yaml").write_text(yaml.safe_dump(sections))
    config = load_config("job/config.yaml", ["--data.eval", "held_out.jsonl"])
    here = Path.cwd()
    assert config.model.name == str(here / "job/weights")
    assert config.data.train == str(here / "job/rows.jsonl")
    assert config.rewards[0].function == str(here / "job/mine.py:f")
    assert config.data.eval == str(here / "held_out.jsonl")
    assert config.run.dir.absolute() == here / "out"


def test_a_config_object_is_accepted_as_it_is():
    config = load_config(MINIMAL)
    assert load_config(config) == config


@pytest.mark.parametrize(("rollouts", "group", "size"), [(8, 1, 8), (60, 6, 12), (64, 32, 32)])
def test_the_default_batch_is_whole_groups_within_the_rollouts(rollouts, group, size):
    flags = [f"--method.rollouts={rollouts}", f"--method.samples_per_prompt={group}"]
    assert load_config(MINIMAL, flags).method.batch_size == size


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--method.rolouts 4", "method.rolouts: unknown key. Did you mean 'rollouts'"),
        ("--lr 1", "lr: unknown key. Did you mean optimizer.lr"),
        ("--rewards.0.lable x", "rewards.0.lable: unknown key"),
        ("--method.name ppp", "method.name: .*Did you mean 'ppo'"),
        ("--optimizer.lr fast", "optimizer.lr: should be a valid number"),
        ("--optimizer.lr .nan", "optimizer.lr: should be a finite number"),
        ("--method.rollouts 0", "^method.rollouts: should be greater than 0, but is 0.$"),
        ("--run.steps true", "run.steps: is not a switch"),
        ("--generation.top_p 1.5", "generation.top_p: should be less than or equal to 1"),
        ("--generation.min_new_tokens 99", "above max_new_tokens"),
        ("--method.samples_per_prompt 5", "multiple of samples_per_prompt"),
        ("--method.batch_size 99", "above rollouts"),
        ("--method.kl.coef 0 --method.kl.target 6", "needs a coef above 0"),
        ("--rewards []", "rewards: ppo needs at least one"),
        ("--rewards.0.model some/judge", "rewards.0: should have exactly one of"),
        ("--data.template {prompt", "data.template: has an unmatched brace"),
        ("--run.epochs 2", "run.epochs: ppo does not take this key. It is for: sft, reward"),
        ("--method.name sft --method.gamma 1", "method.gamma: sft does not take .* for: ppo"),
        ("--method.zero_point both", "method.zero_point: ppo does not take .* for: reward"),
        ("--method.name reward", "rewards: reward does not take this key. It is for: sft, ppo"),
        ("--method.critic_from a --method.critic shared", "critic_from needs critic: separate"),
        ("--generation.temperature 0", "generation.temperature: ppo learns from samples"),
        ("--generation.beams 2", "beam search does not sample"),
        ("--evaluation.generation.length_penalty 2", "evaluation.generation: length_penalty"),
        ("--evaluation.generation.min_new_tokens 99", "evaluation.generation: min_new_tokens"),
        ("--evaluation.metrics [rougel]", "evaluation.metrics.0.*Did you mean 'rougeL'"),
        ("--rewards [distinct2]", "rewards.0: distinct2 cannot be a reward"),
        ("--data.max_completion_tokens 9", "Use generation.max_new_tokens"),
        ("--data.template {completion}{prompt}", "as its last place"),
        ("--model.load_kwargs.dtype bfloat16", "load_kwargs cannot set dtype"),
        ("--run.steps", "--run.steps needs a value"),
        ("run.steps=3", "Unexpected 'run.steps=3'"),
    ],
)
def test_a_mistake_names_its_key(flags, cause):
    with pytest.raises(UsageError, match=cause):
        load_config(MINIMAL, flags.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("run: {}\nmodel: a\nrun: {}", "line 3: .*'run' appears twice"),
        ("model:\n\tname: a", "line 2: not valid YAML"),
        ("", "should hold the sections"),
        ("model: a", "data: this key is required"),
    ],
)
def test_a_broken_file_is_explained(text, cause):
    Path("config.yaml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        load_config("config.yaml")


@pytest.mark.parametrize("name", recipes.names())
def test_a_printed_recipe_is_the_same_job_from_another_folder(name):
    Path("copy.yaml").write_text(recipes.text(name))
    config = load_config("copy.yaml")
    assert config == load_config(name)


def test_the_demo_holds_out_other_prompts_than_it_trains_on():
    data = load_config("sentiment").data
    train, held_out = (Path(file).read_text() for file in (data.train, data.eval))
    assert not set(train.splitlines()) & set(held_out.splitlines())
