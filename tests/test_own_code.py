"""Methods, loaders, row functions and arguments of the user's own, named in a config."""

import json
import pickle
import random
from datetime import date
from pathlib import Path

import pytest
import torch
import yaml
from datasets import Dataset, DatasetDict

import onetrunk
import tiny
from benchmarks.soak import differences
from onetrunk import UsageError, cli
from onetrunk.config.load import load_config
from onetrunk.config.save import write_config
from onetrunk.data.columns.reading import read_splits
from onetrunk.data.config import RowsConfig
from onetrunk.extend import PPO, PPOConfig

CODE = """
from onetrunk.extend import *

class SameConfig(PPOConfig):
    unused: int = 0

class Doubled(SFT):
    def __init__(self, factor):
        self.factor = factor
    def terms(self, model, pieces, targets):
        terms = super().terms(model, pieces, targets)
        return terms._replace(loss=self.factor * terms.loss)

class DoubledConfig(SFTConfig):
    factor: float = 2
    def build(self, rows):
        return Doubled(self.factor)

class JudgeConfig(RewardModellingConfig): ...
class UnfinishedConfig(OnlineConfig): ...

def load(split, count):
    return [{"words": f"{split} {'a' * at}"} for at in range(count)]

def as_prompt(row, mark="?"):
    return {"prompt": row["words"] + mark}

def length(completions, scale=1):
    return [scale * len(text) for text in completions]

class Silent: ...
"""


@pytest.fixture(autouse=True)
def _own_code(_in_a_scratch_folder):
    Path("job").mkdir()
    Path("job/own.py").write_text(CODE)


def splits(purpose="prompts", **data):
    return [rows and list(rows) for rows in read_splits(RowsConfig(**data), purpose)]


def test_a_file_names_them_all_relative_to_itself(make_config, capsys):
    config = make_config(method={"name": "own.py:SameConfig"}, run={"steps": 1})
    loader = {"function": "own.py:load", "args": {"count": 4}}
    config["data"] = {"train": loader, "eval": loader, "prepare": "own.py:as_prompt"}
    config["rewards"] = [{"function": "own.py:length", "args": {"scale": -2}}]
    Path("job/job.yaml").write_text(yaml.dump(config))
    cli.main(["train", "job/job.yaml", "--method.unused", "3"])

    run = Path("runs/same-1")
    for sample in map(json.loads, (run / "samples.jsonl").read_text().splitlines()):
        assert sample["prompt"].startswith(
            {"eval": "validation", "train": "train"}[sample["split"]]
        )
        assert sample["prompt"].endswith("?")
        assert sample["reward"] == -2 * len(sample["completion"])
    assert load_config(run / "config.yaml").method.unused == 3

    Path("rows.csv").write_text("Words\nso\nand so\n")
    cli.main(["eval", str(run), "--data", "rows.csv", "--samples", "read.jsonl"])
    assert '"and so?"' in Path("read.jsonl").read_text()

    Path("job").rename("moved")  # the code may move, and its arguments may not change
    resume = ["train", "moved/job.yaml", "--resume", "--run.steps=2", "--method.unused=3"]
    with pytest.raises(SystemExit):
        cli.main([*resume, "--rewards.0.args.scale", "5"])
    assert "rewards.0.args.scale: was -2, and is now 5" in capsys.readouterr().err
    cli.main(resume)
    assert "after step 1 of 2" in capsys.readouterr().out


def test_a_subclass_that_changes_nothing_trains_as_its_base(make_config):
    own = onetrunk.train(make_config(method={"name": "job/own.py:SameConfig"}))
    base = onetrunk.train(make_config())
    assert [d for d in differences(own.dir, base.dir) if "checkpoints" not in d] == []


class Noting(PPO):
    def targets(self, experience):
        targets, figures = super().targets(experience)
        return targets, figures | {"mine": torch.tensor(3.0)}

    def state_dict(self):
        return super().state_dict() | {"mine": torch.tensor(2.5)}


class NotingConfig(PPOConfig):
    def build(self):
        return Noting(self)


@pytest.mark.parametrize("form", ["class", "instance", "in a Config"])
def test_a_method_may_be_a_python_object_and_may_give_tensors(make_config, form):
    config = make_config(run={"steps": 1})
    method = {"name": NotingConfig} if form == "class" else NotingConfig(name="ppo")
    config["method"] = method
    run = onetrunk.train(onetrunk.Config(**config) if form == "in a Config" else config)
    assert run.metrics[0]["mine"] == 3
    assert '"mine": 2.5' in (run.dir / "checkpoints/step-000001/state.json").read_text()


def test_a_files_parts_share_its_state_for_one_run_and_import_their_neighbours(make_config):
    Path("job/late_neighbour.py").write_text("OFFSET = 10")
    Path("job/shared.py").write_text(
        "import onetrunk\nseen = []\n"
        "class Counting(onetrunk.Callback):\n"
        "    def on_step(self, run, metrics): seen.append(run.step)\n"
        "def reward(completions):\n"
        "    from late_neighbour import OFFSET\n"
        "    return [OFFSET + len(seen)] * len(completions)"
    )
    config = make_config(rewards=["job/shared.py:reward"], run={"steps": 2})
    for _ in range(2):
        run = onetrunk.train(config | {"callbacks": ["job/shared.py:Counting"]})
        assert [line["reward"] for line in run.metrics] == [10, 11]


def test_numbers_as_keys_of_args_survive_the_run_folder(make_config):
    reward = {"function": "job/own.py:length", "args": {"scale": {0: 1.0, "1": 2.0}}}
    write_config(load_config(make_config(rewards=[reward])), Path("job"))
    assert load_config("job/config.yaml").rewards[0].args == reward["args"]


def test_a_loop_may_log_into_its_run_folder_and_a_save_loses_nothing(make_trainer):
    trainer = make_trainer(run={"dir": "mine"})
    Path("mine/tensorboard").mkdir(parents=True)
    Path("mine/metrics.jsonl").write_text('{"mine": 1}\n')
    trainer.update()
    assert (trainer.save() / "config.json").is_file()
    assert Path("mine/tensorboard").is_dir() and "mine" in Path("mine/metrics.jsonl").read_text()

    Path("job/config.json").write_text("{}")
    with pytest.raises(UsageError, match=r"job/config\.json is in the way"):
        trainer.save("job")


def test_an_offline_method_gives_its_own_loss(make_offline):
    plain, own = (
        onetrunk.Trainer(make_offline("sft", method=method)).update()["loss"]
        for method in ({}, {"name": "job/own.py:DoubledConfig", "factor": 3})
    )
    assert own == pytest.approx(3 * plain)


def test_a_checkpoint_exports_without_the_methods_code(make_offline):
    run = onetrunk.train(make_offline("reward", method={"name": "job/own.py:JudgeConfig"}))
    Path("job/own.py").unlink()
    cli.main(["export", str(run.dir), "out", "--checkpoint", "last"])
    assert "ForSequenceClassification" in Path("out/config.json").read_text()


def test_a_methods_config_survives_pickling_and_sees_an_edit(make_config):
    config = make_config(method={"name": "job/own.py:SameConfig"})
    method = load_config(config).method
    assert pickle.loads(pickle.dumps(method)) == method
    Path("job/own.py").write_text(CODE.replace("unused: int = 0", "unused: int = 70"))
    assert load_config(config).method.unused == 70


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"name": "job/own.py:SameConfig", "unuse": 1}, "^method.unuse: .* Did you mean 'unused'"),
        ({"name": "job/own.py:SameConfig", "unused": "x"}, "^method.unused: should be a valid int"),
        ({"name": "job/own.py:SameConfig", "kl": {"cof": 1}}, "^method.kl.cof: .* mean 'coef'"),
        ({"name": "job/own.py:Doubled"}, "^method.name: Doubled should be the method's config"),
        ({"name": "job/own.py:UnfinishedConfig"}, r"^method.name: UnfinishedConfig needs build"),
        ({"name": "job/own.py:SameConfg"}, r"^method.name: .*Did you mean 'SameConfig'\?$"),
        ({"name": "absent.py:Mine"}, "^method.name: there is no file"),
    ],
)
def test_a_wrong_method_is_named(make_config, method, message):
    with pytest.raises(UsageError, match=message):
        load_config(make_config(method=method))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"function": "job/own.py:length", "args": {"scal": 1}}, "0.args.scal: .* mean 'scale'"),
        ({"function": "job/own.py:length", "args": {"completions": 1}}, "comes from the samples"),
        ("job/own.py:Silent", "rewards.0.function: the class Silent has no __call__"),
    ],
)
def test_wrong_args_are_named(make_trainer, entry, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(rewards=[entry])


def test_args_come_before_a_column_and_the_tokenizer_only_by_name(make_trainer):
    seen = {}

    def reward(completions, tokenizer, level, **columns):
        seen.update(level=level, eos=tokenizer.eos_token)
        return [0] * len(completions)

    def other(**columns):
        seen["names"] = set(columns)
        return [0] * len(columns["prompts"])

    rewards = [{"function": reward, "args": {"level": 3}}, other]
    trainer = make_trainer(rewards=rewards, data={"train": [{"prompt": "a", "level": 1}]})
    trainer.score(trainer.generate())
    names = {"prompts", "completions", "completion_ids", "level"}
    assert seen == {"level": 3, "eos": "</s>", "names": names}


def test_a_loader_may_return_any_form_of_rows():
    rows = [{"prompt": "a"}, {"prompt": "b"}]
    dataset = Dataset.from_list(rows)
    for form in (rows, iter(rows), dataset, dataset.to_pandas(), ["a", "b"]):
        assert splits(train=lambda form=form: form) == [rows, None]
    by_split = {"train": dataset, "validation": dataset.select([1])}
    for form in (by_split, DatasetDict(by_split)):
        assert splits(train=lambda form=form: form) == [rows, rows[1:]]
    assert splits(train={"function": lambda: rows, "split": "train[1:]"}) == [rows[1:], None]
    assert splits(train={"function": lambda split: [split], "split": "x"})[0] == [{"prompt": "x"}]


def test_own_draws_are_the_same_each_time_and_leave_the_callers_alone():
    def read():
        data = {"train": lambda: random.sample("abcdefgh", 8)}
        return splits(**data, prepare=lambda text: text + str(random.random()))

    before = random.getstate()
    first = read()
    assert random.getstate() == before
    random.random()
    assert read() == first


def test_prepare_drops_and_multiplies_rows_before_columns_apply():
    def parts(row):
        if row["text"]:
            return [{"part": part, "day": date(2020, 1, 1)} for part in row["text"].split()]
        return None

    given = [{"text": "a b"}, {"text": ""}, {"Text": "c"}]
    train, _ = splits(train=given, prepare=parts, columns={"prompt": "part"})
    assert [(row["prompt"], row["day"].year) for row in train] == [(p, 2020) for p in "abc"]
    assert given[2] == {"Text": "c"}


def test_prompts_given_to_a_trainer_are_not_prepared(make_trainer):
    data = {"train": [{"words": "a"}], "prepare": "job/own.py:as_prompt"}
    assert make_trainer(data=data).generate(["so"]).rows[0]["prompt"] == "so"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": "job/own.py:load"}, "data.train.args: load needs 'count'"),
        ({"train": lambda: None}, "data.train: the function returned None"),
        ({"train": lambda: []}, "data.train: what lambda returned has no rows"),
        ({"prepare": lambda row: None}, "data.prepare kept no row of the list"),
        ({"prepare": lambda row: 5}, "row 1: data.prepare: it should return a row"),
        ({"prepare": lambda row: row["words"]}, "row 2: .* on the key 'words'. .* are: other"),
        ({"prepare": lambda row: None if "words" in row else row}, "row 2, after data.prepare: no"),
    ],
)
def test_a_fault_in_own_rows_names_its_place(data, message):
    with pytest.raises(UsageError, match=message):
        splits(**{"train": [{"words": "a"}, {"other": "b"}]} | data)


def test_sft_evaluates_prompts_without_responses_if_it_can_score_its_own(make_offline, caplog):
    data = {"eval": [{"prompt": prompt} for prompt in tiny.PROMPTS]}
    with pytest.raises(UsageError, match="no column 'completion'"):
        onetrunk.Trainer(make_offline("sft", data=data))
    trainer = onetrunk.Trainer(make_offline("sft", data=data, rewards=["job/own.py:length"]))
    metrics = trainer.evaluate().metrics
    assert "eval/reward" in metrics and "eval/loss" not in metrics
    assert "there is no eval/loss" in caplog.text
