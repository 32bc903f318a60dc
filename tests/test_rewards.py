"""Reward functions and classifiers: what they are given, and what becomes of their scores."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import TypeAdapter
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, BertConfig, RobertaConfig

import tiny
from onetrunk import Trainer, UsageError
from onetrunk.scoring.rewards.config import RewardConfig
from onetrunk.scoring.rewards.samples import Samples
from reading import loaded_scorer

ROWS = [{"prompt": "a long prompt", "answer": 1}, {"prompt": "so", "answer": 2}]
SAMPLES = Samples(ROWS, [" x", " y and"], [[7, 8, 9], [7]], 3)


def scorer(*entries, batch_tokens=1000):
    configs = TypeAdapter(list[RewardConfig]).validate_python(entries)
    return loaded_scorer(configs, ROWS, batch_tokens)


def test_a_function_gets_each_samples_own_columns_and_raw_prompt(make_trainer):
    rows = [{"prompt": prompt, "size": len(prompt)} for prompt in tiny.PROMPTS]
    calls = []
    trainer = make_trainer(
        data={"train": rows, "template": "{prompt}:", "max_prompt_tokens": 8},
        rewards=[lambda **given: calls.append(given) or given["size"]],
    )
    rollouts = trainer.generate()
    assert trainer.score(rollouts).total.tolist() == list(map(len, calls[0]["prompts"]))
    assert sorted(calls[0]["prompts"]) == sorted(tiny.PROMPTS)
    assert set(calls[0]) == {"prompts", "completions", "completion_ids", "size"}
    for at, ids in enumerate(calls[0]["completion_ids"]):
        assert rollouts.sequences.prompts[at][1] == tiny.ids_of(calls[0]["prompts"][at])[0]
        text = trainer.tokenizer.decode(ids[: len(ids) - int(rollouts.finished[at])])
        assert calls[0]["completions"][at] == text.replace("<pad>", "")


def test_chat_rows_give_messages_that_are_safe_to_edit():
    def reward(prompts, completions):
        prompts[0] += completions[0]
        assert prompts == [[question, {"role": "assistant", "content": "oh"}]]
        return [1]

    question = {"role": "user", "content": "hi"}
    rows = [{"prompt": [question]}]
    scorer(reward)(Samples(rows, ["oh"], [[7]], 1))
    assert rows == [{"prompt": [question]}]


def test_rewards_are_summed_by_weight_and_logged_apart():
    scores = scorer(
        {"function": lambda answer: answer, "weight": 10, "name": "whole"},
        {"function": lambda: [[1, 2, 3], [4]], "weight": -1},
        lambda: [0.5, [0.25]],
    )(SAMPLES)
    assert scores.per_token.tolist() == [[-1, -2, 7.5], [16.25, 0, 0]]
    assert scores.by_name == {"whole": [1, 2], "lambda": [6, 4], "lambda_2": [0.5, 0.25]}


@pytest.mark.parametrize(
    "returned",
    [
        (True, 0),
        np.array([1, 0], dtype=np.float16),
        [np.int64(1), np.bool_(False)],
        torch.tensor([1, 0], dtype=torch.bfloat16),
        list(torch.tensor([1.0, 0.0], requires_grad=True)),
    ],
)
def test_scores_may_come_in_any_numeric_form(returned):
    assert scorer(lambda: returned)(SAMPLES).total.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        ([1, math.nan], "NaN for the completion ' y and'"),
        ([1, [None]], "None for the completion ' y and'"),
        ([[1, -math.inf, 1], 1], "-inf for the completion ' x'"),
        ([1e39, 1], "1e\\+39"),
        (["1", 1], "'1'"),
        ([1], "1 scores for 2 samples"),
        ([[1, 2], 1], "2 scores for the 3 tokens"),
        (None, "None. It should return a score for each sample"),
    ],
)
def test_a_missing_or_broken_score_raises(returned, cause):
    with pytest.raises(UsageError, match=f"The reward 'mine' returned {cause}"):
        scorer({"function": lambda: returned, "name": "mine"})(SAMPLES)


def test_functions_come_from_files_modules_partials_and_objects():
    class Judge:
        def __call__(self, answer):
            return answer

    Path("helping.py").write_text("def twice(answer): return [2 * a for a in answer]")
    Path("mine.py").write_text("from helping import twice\ndef outer(answer): return twice(answer)")
    scaled = partial(lambda answer, by: [by * a for a in answer], by=3)
    entries = [{"function": "mine.py:outer"}, {"function": "helping:twice"}, scaled, Judge()]
    expected = {"outer": [2, 4], "twice": [2, 4], "lambda": [3, 6], "Judge": [1, 2]}
    assert scorer(*entries)(SAMPLES).by_name == expected


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("absent.py:f", "there is no file absent.py"),
        ("absent:f", "there is no module 'absent'"),
        ("mine.py:brevety", "Did you mean 'brevity'"),
        (lambda answers: answers, "needs 'answers'.* Did you mean 'answer'"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_at_the_start(function, cause):
    Path("mine.py").write_text("def brevity(completions): ...")
    with pytest.raises(UsageError, match=rf"rewards\.0\.function: .*{cause}"):
        scorer({"function": function})


def save_classifier(kind, labels, padding_side="right"):
    """With a vocabulary in another order than the policy's."""
    names = {"id2label": dict(enumerate(labels)), "initializer_range": 0.4}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {
        "encoder": BertConfig(vocab_size=64, max_position_embeddings=32, **sizes, **names),
        "roberta": RobertaConfig(
            vocab_size=64, max_position_embeddings=33, pad_token_id=tiny.PAD, **sizes, **names
        ),
        "decoder": tiny.config("gpt2", **names),
        "decoder without pad": tiny.config("gpt2", pad_token_id=None, **names),
    }[kind]
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    tokens = [*tiny.SPECIAL, *reversed(tiny.TOKENS[len(tiny.SPECIAL) :])]
    tokenizer = tiny.tokenizer("<s> $A </s>", tokens, padding_side=padding_side)
    model.save_pretrained("judge")
    tokenizer.save_pretrained("judge")
    return lambda text: model(torch.tensor([tokenizer.encode(text)])).logits[0].detach()


@pytest.mark.parametrize("kind", ["encoder", "decoder", "decoder without pad"])
@pytest.mark.parametrize(("side", "batch_tokens"), [("left", 1000), ("right", 1000), ("left", 1)])
def test_a_classifier_gives_the_standalone_score_of_the_text(kind, side, batch_tokens):
    logits = save_classifier(kind, ["bad", "good", "other"], side)
    scores = scorer({"model": "judge", "label": "good"}, batch_tokens=batch_tokens)(SAMPLES)
    expected = [logits(text).softmax(-1)[1] for text in ("a long prompt x", "so y and")]
    assert_close(scores.total, torch.stack(expected))


def test_a_one_output_model_gives_its_raw_score_of_the_templated_text():
    logits = save_classifier("encoder", ["score"])
    scores = scorer({"model": "judge", "template": "{completion}."})(SAMPLES)
    assert_close(scores.total, torch.cat([logits(" x."), logits(" y and.")]))


def test_a_classifier_reads_a_chat_in_its_own_chat_template():
    logits = save_classifier("decoder", ["score"])
    Path("judge/chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    samples = Samples([{"prompt": [{"role": "user", "content": "hi"}]}], ["oh"], [[7]], 1)
    assert_close(scorer({"model": "judge"})(samples).total, logits("<user>hi</s><assistant>oh"))


@pytest.mark.parametrize("kind", ["encoder", "roberta"])
def test_a_text_beyond_the_classifiers_context_keeps_its_end(kind, caplog):
    logits = save_classifier(kind, ["score"])
    scores = scorer({"model": "judge"})(Samples([{"prompt": "a" * 50}], ["end"], [[7]], 1))
    assert_close(scores.total, logits("a" * 27 + "end"))
    assert "shortened the prompt in some rows" in caplog.text


def test_a_classifier_reads_all_of_a_completion_or_refuses_it():
    logits, rows = save_classifier("encoder", ["score"]), [{"prompt": "a" * 50}]
    judge = scorer({"model": "judge"})
    assert_close(judge(Samples(rows, ["b" * 28], [[7]], 1)).total, logits("aa" + "b" * 28))
    with pytest.raises(UsageError, match=r"rewards\.0: the text 'bbb.* context of 32"):
        judge(Samples(rows, ["b" * 30], [[7]], 1))
    with pytest.raises(UsageError, match="max_new_tokens is 32"):
        judge.require_room(32)


@pytest.mark.parametrize(
    ("label", "cause"), [(None, "which class to reward: bad, good"), ("Good", "mean 'good'")]
)
def test_a_wrong_label_is_refused(label, cause):
    save_classifier("encoder", ["bad", "good"])
    with pytest.raises(UsageError, match=cause):
        scorer({"model": "judge", "label": label})


def test_a_label_may_be_an_index():
    save_classifier("encoder", ["bad", "good"])
    by_name = scorer(*({"model": "judge", "label": x} for x in ("good", 1, "1")))(SAMPLES).by_name
    assert by_name["judge"] == by_name["judge_2"] == by_name["judge_3"]


def test_a_language_model_is_not_taken_for_a_classifier(saved_model):
    with pytest.raises(UsageError, match=r"no weights for score\.weight"):
        scorer({"model": saved_model("gpt2"), "label": 0})


def test_numeric_match_refuses_a_reference_without_a_number(make_config):
    rows = [{"prompt": "a", "references": ["0"]}, {"prompt": "b", "references": ["many"]}]
    with pytest.raises(UsageError, match=r"rewards\.0 cannot use .*'many' has no number"):
        Trainer(make_config(rewards=["numeric_match"], data={"train": rows}))
