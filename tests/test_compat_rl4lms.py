"""Classes in the style of RL4LMs, through their adapters."""

from pathlib import Path

import pytest
import yaml

import jobs
import tiny
from onetrunk import UsageError, cli
from onetrunk.compat import rl4lms

CLASSES = """
from onetrunk.compat.rl4lms import BaseMetric, RewardFunction, Sample, TextGenPool

class Words(TextGenPool):
    @classmethod
    def prepare(cls, split, size):
        return cls([Sample(at, split, ["a" * at], {"bonus": at}) for at in range(1, size + 1)])

class Long(RewardFunction):
    def __init__(self, scale):
        self.scale = scale
    def __call__(self, before, action, after, done, meta_info=None):
        assert len(after.target_or_reference_texts[0]) == meta_info["bonus"]
        return self.scale * len(after.context_text) if done else 0

class Sizes(BaseMetric):
    def compute(self, prompts, generated, references, meta_infos=None, model=None, split=None):
        sizes = [len(texts[0]) for texts in references]
        mean = sum(sizes) / len(sizes)
        return {"mean": (sizes, mean), "most": (sizes, max(sizes)), "n": (None, 9)}
"""
IDS = [[*tiny.ids_of("ab"), tiny.EOS], tiny.ids_of("c")]


def scored(kind):
    columns = {"completion": ["x", "y"], "level": [1, 2]}
    return rl4lms.Reward(kind)(["p", "q"], ["ab", "c"], IDS, tiny.tokenizer(), **columns)


def test_a_pool_a_reward_and_a_metric_train_from_a_file(make_config):
    def adapted(adapter, name, **args):
        args = {"wraps": name, "args": args}
        return {"function": f"onetrunk.compat.rl4lms:{adapter}", "args": args}

    config = make_config(rewards=[adapted("Reward", "old.py:Long", scale=2)], run={"steps": 1})
    config["data"] = {key: adapted("pool", "old.py:Words", size=3) for key in ("train", "eval")}
    config["evaluation"] = {"metrics": [adapted("Metric", "old.py:Sizes") | {"name": "sizes"}]}
    Path("job").mkdir()
    Path("job/old.py").write_text(CLASSES)
    Path("job/job.yaml").write_text(yaml.dump(config))
    cli.main(["train", "job/job.yaml"])

    (line,) = jobs.lines(Path("runs/ppo-1/metrics.jsonl"))
    assert [line[f"eval/sizes/{name}"] for name in ("mean", "most", "n")] == [2, 3, 9]
    for sample in jobs.lines(Path("runs/ppo-1/samples.jsonl")):
        assert sample["prompt"] == {"train": "train", "eval": "val"}[sample["split"]]
        assert sample["reward"] == 2 * len(sample["completion"])


def test_a_reward_sees_each_token():
    calls = []

    class Noting(rl4lms.RewardFunction):
        def __call__(self, before, action, after, done, meta_info=None):
            calls.append((before.context_text, action, after.action_history, done, meta_info))
            return len(calls)

    assert scored(Noting) == [[1, 2, 3], [4]]
    a, b, c = tiny.ids_of("abc")
    assert calls == [
        ("", a, ["a"], False, {"level": 1}),
        ("a", b, ["a", "b"], False, {"level": 1}),
        ("ab", tiny.EOS, ["a", "b", "</s>"], True, {"level": 1}),
        ("", c, ["c"], True, {"level": 2}),
    ]


def test_a_batched_reward_gets_an_entry_for_each_token():
    class Batched(rl4lms.BatchedRewardFunction):
        def __call__(self, prompt_texts, gen_texts, ref_texts, dones, meta_infos=None):
            assert prompt_texts == ["p", "p", "p", "q"]
            assert gen_texts == ["a", "ab", "ab", "c"]
            assert ref_texts == [["x"], ["x"], ["x"], ["y"]]
            return [10 * done + meta["level"] for done, meta in zip(dones, meta_infos, strict=True)]

    assert scored(Batched) == [[1, 1, 11], [12]]


def test_a_class_reads_the_prompt_in_its_template_and_only_the_datas_columns():
    class Seeing(rl4lms.BaseMetric):
        def __init__(self, name):
            self.name = name

        def compute(self, prompts, generated, references, meta_infos=None, model=None, split=None):
            return {self.name: (None, (prompts, meta_infos))}

    metric = rl4lms.Metric(Seeing, {"name": "seen"}, template="say: {prompt}.")
    (prompts, metas) = metric(["p"], ["a"], completion_ids=[[1]], level=[2])["seen"]
    assert (prompts, metas) == (["say: p."], [{"level": 2}])


def test_faults_are_named():
    class PerSample(rl4lms.BatchedRewardFunction):
        def __call__(self, *_):
            return [0, 0]

    with pytest.raises(UsageError, match="returned 2 scores for 4 tokens"):
        scored(PerSample)
    with pytest.raises(UsageError, match=r"args.wraps: 'rouge' should be written as file.py:Class"):
        rl4lms.Reward("rouge")
