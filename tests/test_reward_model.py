"""Training a reward model, exporting it, and using it in RL."""

import json
import math

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import onetrunk
import tiny
from driving import first_gradient, network, perturb, step, weights
from onetrunk import Trainer, UsageError
from onetrunk.methods.reward import RewardModelling
from onetrunk.scoring.rewards.config import ClassifierRewardConfig
from onetrunk.scoring.rewards.samples import Samples
from reading import chat, loaded_scorer

pytestmark = pytest.mark.rotated

BACKBONES = ["gpt2", "llama", "t5", "bart", "bert", "roberta", "distilbert"]
WITH_EVAL = {"eval": tiny.PAIRS}
UNCENTRED = {"zero_point": "none"}


class Exported:
    """The saved model, in plain transformers, one unpadded text at a time."""

    def __init__(self, folder):
        self.model, report = AutoModelForSequenceClassification.from_pretrained(
            folder, output_loading_info=True
        )
        assert not report["missing_keys"] and not report["unexpected_keys"]
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def __call__(self, texts):
        inputs = (self.tokenizer(text, return_tensors="pt") for text in texts)
        return torch.cat([self.model(**one).logits[:, 0] for one in inputs])


def texts(side, pairs=tiny.PAIRS):
    return [pair["prompt"] + pair[side] for pair in pairs]


def scores(trainer, side):
    return torch.tensor([sample[f"{side}_score"] for sample in trainer.evaluate().samples])


def test_the_loss_by_hand():
    terms = RewardModelling().terms_of(torch.tensor([math.log(3), 0, -math.log(4), -200]))
    assert_close(terms.loss, torch.tensor([math.log(4 / 3), math.log(2), math.log(5), 200]))
    assert terms.logged["accuracy"].tolist() == [1, 0.5, 0, 0]


@pytest.mark.rotated(at_most=4)
@pytest.mark.parametrize("family", BACKBONES)
@pytest.mark.parametrize("micro_batch_tokens", [1, 4000])
def test_padding_and_splitting_never_enter_the_gradient(make_offline, family, micro_batch_tokens):
    pairs = [*tiny.PAIRS, {"prompt": "a</s>b", "chosen": "c", "rejected": "d</s>e"}]
    config = make_offline(
        "reward",
        family,
        data={"train": pairs},
        method=UNCENTRED,
        optimizer={"max_grad_norm": None},
        memory={"micro_batch_tokens": micro_batch_tokens},
    )
    trainer = Trainer(config)
    exported = Exported(trainer.save())
    margins = exported(texts("chosen", pairs)) - exported(texts("rejected", pairs))
    (-margins.sigmoid().log()).mean().backward()
    expected = {f"model.{name}": p.grad for name, p in exported.model.named_parameters()}
    assert_close(first_gradient(trainer), expected, atol=2e-5, rtol=1e-3)


@pytest.mark.rotated(at_most=3)
@pytest.mark.parametrize("family", BACKBONES)
@pytest.mark.parametrize("way", tiny.WAYS)
def test_the_export_gives_the_same_centred_scores(make_offline, family, way):
    trainer = Trainer(make_offline("reward", family, way, data=WITH_EVAL))
    start = weights(trainer)
    perturb(trainer)
    trainer.update()
    trained = weights(trainer)
    exported = Exported(trainer.save())
    for side in ("chosen", "rejected"):
        assert_close(exported(texts(side)), scores(trainer, side), atol=1e-4, rtol=0)
    assert exported(texts("chosen")).mean().item() == pytest.approx(0, abs=1e-4)
    batch = exported.tokenizer(texts("chosen"), padding=True, return_tensors="pt")
    assert_close(exported.model(**batch).logits[:, 0], scores(trainer, "chosen"), atol=1e-4, rtol=0)

    assert_close(weights(trainer), trained, atol=0, rtol=0)  # centring and merging left no trace
    frozen = {name for name, p in network(trainer).named_parameters() if not p.requires_grad}
    assert bool(frozen) == (way != "full")
    assert all(torch.equal(start[name], trained[name]) for name in frozen)


@pytest.mark.parametrize(("family", "spread"), [("bert", 1e-5), ("gpt2", 1e-3)])
def test_centring_subtracts_one_constant_with_or_without_a_bias(make_offline, family, spread):
    letters = "abcdefghij"
    pairs = [{"prompt": a, "chosen": a + b, "rejected": b} for a in letters for b in letters]
    found = {}
    for zero_point in ("none", "both"):
        data = {"train": pairs, "eval": pairs}
        trainer = Trainer(
            make_offline("reward", family, data=data, method={"zero_point": zero_point})
        )
        perturb(trainer)
        for name, weight in trainer.model.named_parameters():
            if name.endswith("ln_f.bias"):  # as in a trained model, the states have a mean
                weight.data += 1
        found[zero_point] = torch.cat([scores(trainer, "chosen"), scores(trainer, "rejected")])
    assert found["none"].mean().abs() > 0.01
    assert_close(found["both"], found["none"] - found["none"].mean(), atol=spread, rtol=0)


def test_top_layers_trains_those_the_final_norm_and_the_head(make_offline):
    model = Trainer(make_offline("reward", "gpt2", "top_layers")).model
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    parts = {".".join(name.removeprefix("transformer.").split(".")[:2]) for name in trained}
    assert parts == {"h.2", "ln_f.weight", "ln_f.bias", "score.weight"}


def test_a_pipeline_gives_the_raw_score_without_a_pad_token_of_the_models_own(make_offline):
    tokenizer = tiny.tokenizer(pad_token=None, padding_side="left")
    trainer = Trainer(make_offline("reward", model={"tokenizer": tokenizer}, data=WITH_EVAL))
    piped = pipeline("text-classification", str(trainer.save()))(texts("chosen"), batch_size=6)
    assert_close(torch.tensor([one["score"] for one in piped]), scores(trainer, "chosen"))


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("family", ["llama", "t5", "bert"])
def test_it_learns_what_length_cannot_tell(make_offline, family):
    def pairs(prompts):
        return [{"prompt": p, "chosen": f"{p}x.", "rejected": f"{p}y."} for p in prompts]

    data = {"train": pairs("abcdefgh"), "eval": pairs(["ij", "k", "lmn", "o"])}
    last = onetrunk.train(make_offline("reward", family, data=data, run={"steps": 25})).metrics[-1]
    assert (last["eval/accuracy"], last["eval/length_accuracy"]) == (1, 0.5)
    assert last["eval/loss"] < math.log(2) / 2


def test_length_accuracy_is_that_of_the_better_rule(make_offline):
    sides = [("a", "bb"), ("a", "bbb"), ("aa", "b"), ("a", "b"), ("a", "bb")]
    for order in (1, -1):
        rows = [
            dict(zip(("prompt", "chosen", "rejected"), ("p", *s[::order]), strict=True))
            for s in sides
        ]
        found = Trainer(make_offline("reward", data={"eval": rows})).evaluate().metrics
        assert found["eval/length_accuracy"] == 3.5 / 5


def test_in_evaluation_a_pair_left_identical_is_a_tie(make_offline):
    rows = [{"prompt": "a", "chosen": "bcd", "rejected": "bce"}]
    trainer = Trainer(make_offline("reward", data={"eval": rows, "max_completion_tokens": 2}))
    assert trainer.evaluate().metrics["eval/accuracy"] == 0.5


def test_pairs_left_identical_are_dropped_and_counted(make_offline, caplog):
    same = [{"prompt": "a", "chosen": "bcd", "rejected": "bce"}]
    limit = {"max_completion_tokens": 2}
    Trainer(
        make_offline("reward", data={"train": [*same, tiny.PAIRS[0] | {"chosen": "x"}], **limit})
    )
    assert "dropped 1 of 2 pairs" in caplog.text
    with pytest.raises(UsageError, match="no row is left: dropped 1 of 1 pairs"):
        Trainer(make_offline("reward", data={"train": same, **limit}))


@pytest.mark.parametrize(
    ("prompt", "chosen", "read"),
    [
        ("a" * 200, "good", "a" * 83 + "TL;DR: good"),
        ("ab", "g" * 200, "abTL;DR: " + "g" * 85),
        ("a" * 200, "g" * 200, "a" * 24 + "TL;DR: " + "g" * 63),
    ],
)
def test_a_text_beyond_the_context_keeps_its_cue(make_offline, prompt, chosen, read):
    rows = [{"prompt": prompt, "chosen": chosen, "rejected": "bad"}]
    data = {"eval": rows, "template": "{prompt}TL;DR: {completion}"}
    trainer = Trainer(make_offline("reward", "bert", data=data))
    assert_close(scores(trainer, "chosen"), Exported(trainer.save())([read]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "t5", "bert"])
@pytest.mark.parametrize(("side", "batch_tokens"), [("right", 1), ("left", 4000)])
def test_in_rl_it_reads_text_as_in_its_training(
    make_offline, make_trainer, family, side, batch_tokens
):
    wrap = {"gpt2": "$A", "t5": "$A </s>", "bert": "<s> $A </s>"}[family]
    other = tiny.tokenizer(wrap, [*tiny.SPECIAL, *tiny.TOKENS[:5:-1]], padding_side=side)
    form = {"template": "so {prompt}? {completion}.", "max_prompt_tokens": 12 + wrap.count("<")}
    run = onetrunk.train(make_offline("reward", family, model={"tokenizer": other}, data=form))
    trainer = make_trainer(
        data={"template": "{prompt}:", "max_prompt_tokens": 5},
        rewards=[{"model": run.dir}],
        memory={"micro_batch_tokens": batch_tokens},
    )
    rollouts = trainer.generate()
    written = [
        f"so {row['prompt'][:6]}? {completion.lstrip()}."
        for row, completion in zip(rollouts.rows, rollouts.completions, strict=True)
    ]
    expected = Exported(run.dir / "model")(written)
    assert_close(trainer.score(rollouts).total, expected, atol=1e-5, rtol=0)


def test_chat_pairs_go_through_the_chat_template_in_both_stages(make_offline, make_trainer):
    pairs = [{"chosen": chat("hi", "yes"), "rejected": chat("hi", "no")}]
    model = {"tokenizer": tiny.chat_tokenizer()}
    judge = Trainer(make_offline("reward", model=model, data={"train": pairs, "eval": pairs}))
    exported = Exported(judge.save("judge"))
    assert_close(scores(judge, "rejected"), exported(["<user>hi</s><assistant>no</s>"]))
    trainer = make_trainer(data={"train": [chat("hi")]}, rewards=[{"model": "judge"}])
    rollouts = trainer.generate()
    expected = exported([f"<user>hi</s><assistant>{text}</s>" for text in rollouts.completions])
    assert_close(trainer.score(rollouts).total, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("opening", ["", " "])
@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_policys_habits_do_not_change_what_it_reads(make_offline, family, opening, is_chat):
    prompts = {False: "hi", True: chat("hi")}
    pair = {"prompt": prompts[is_chat], "chosen": f"{opening}yes", "rejected": f"{opening}no"}
    tokenizer = tiny.tokenizer("$A </s>", chat_template="{{ messages | join('.', 'content') }}")
    sections = {"model": {"tokenizer": tokenizer}, "method": UNCENTRED}
    judge = Trainer(
        make_offline("reward", family, data={"train": [pair], "eval": [pair]}, **sections)
    )
    rewards = [ClassifierRewardConfig(model=judge.save("judge"))]
    rows = [{"prompt": prompt} for prompt in prompts.values() for _ in range(2)]
    scorer = loaded_scorer(rewards, rows, 100)
    found = scorer(Samples(rows, ["yes", " yes"] * 2, [[7]] * 4, 1)).total
    assert_close(found, scores(judge, "chosen").expand(4))


def test_as_a_reward_it_reads_beyond_the_limit_of_its_training(make_offline):
    Trainer(make_offline("reward", data={"max_completion_tokens": 3})).save("judge")
    rows = [{"prompt": "hi"}] * 2
    scorer = loaded_scorer([ClassifierRewardConfig(model="judge")], rows, 100)
    first, second = scorer(Samples(rows, ["yes a", "yes b"], [[7]] * 2, 1)).total
    assert first != second


def test_the_references_score_can_be_subtracted(make_offline, make_trainer):
    exported = Exported(Trainer(make_offline("reward", "bert")).save("judge"))
    reward = {"model": "judge", "subtract_reference": True}
    trainer = make_trainer(data={"train": tiny.DEMONSTRATIONS}, rewards=[reward])
    rollouts = trainer.generate()
    samples = zip(rollouts.rows, rollouts.completions, strict=True)
    own = [row["prompt"] + (text if text[:1].isspace() else f" {text}") for row, text in samples]
    expected = exported(own) - exported(texts("completion", rollouts.rows))
    assert_close(trainer.score(rollouts).total, expected, atol=1e-5, rtol=0)
    with pytest.raises(UsageError, match=r"subtract_reference cannot use data\.train, row 1"):
        make_trainer(rewards=[reward])


def test_what_would_change_its_text_is_refused(make_offline, make_trainer):
    rows = [pair | {"title": "t"} for pair in tiny.PAIRS]
    data = {"train": rows, "template": "{title}:{prompt}"}
    folder = Trainer(make_offline("reward", data=data)).save("judge")
    with pytest.raises(UsageError, match="needs a column 'title'"):
        make_trainer(rewards=[{"model": "judge"}])
    with pytest.raises(UsageError, match="reads text as in its training"):
        make_trainer(rewards=[{"model": "judge", "template": "{completion}"}])
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["onetrunk_text_format"]["format_version"] = 3
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="a later version"):
        make_trainer(rewards=[{"model": "judge"}])


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("way", ["full", "lora"])
def test_it_starts_from_an_sft_run(make_offline, family, way):
    sft = Trainer(make_offline("sft", family, way))
    perturb(sft)
    backbone = Trainer(make_offline("reward", model={"name": sft.save("sft")})).model.base_model
    merged = sft.model.merge_and_unload() if way == "lora" else sft.model
    expected = {k: v for k, v in merged.base_model.state_dict().items() if "lm_head" not in k}
    assert_close(backbone.state_dict(), expected)


def test_a_reward_model_goes_on_training_and_a_classifier_gets_a_new_head(make_offline):
    first = Trainer(make_offline("reward", "bert", data=WITH_EVAL))
    first.update()
    second = Trainer(make_offline("reward", model={"name": first.save("first")}, data=WITH_EVAL))
    assert_close(scores(second, "rejected"), scores(first, "rejected"))

    classifier = AutoModelForSequenceClassification.from_config(tiny.config("bert", num_labels=3))
    classifier.save_pretrained("three")
    for name in ("three", classifier):
        model = {"name": name, "tokenizer": tiny.tokenizer()}
        found = Trainer(make_offline("reward", model=model)).model
        assert found.classifier.out_features == 1
        assert_close(found.bert.state_dict(), classifier.bert.state_dict())


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_a_critic_from_it_starts_with_its_scores(make_offline, make_trainer, family, way):
    judge = Trainer(make_offline("reward", family))
    perturb(judge)
    exported = Exported(judge.save("judge"))
    trainer = make_trainer(family, way, method={"critic_from": "judge"})
    rollouts = trainer.generate()
    values = trainer._training.score(rollouts).values
    for row, prompt in enumerate(rollouts.sequences.prompts):
        for slot in range(len(response := rollouts.completion_ids[row])):
            if (ids := prompt + response[:slot])[-1] != tiny.PAD:
                expected = exported.model(torch.tensor([ids])).logits[0, 0]
                assert_close(values[row, slot], expected, atol=1e-4, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_such_a_critic_learns_and_is_saved(make_offline, make_trainer, family):
    Trainer(make_offline("reward", family)).save("judge")
    trainer = make_trainer(family, "top_layers", method={"critic_from": "judge"})
    start = weights(trainer)
    step(trainer)
    moved = [name for name, now in weights(trainer).items() if not torch.equal(now, start[name])]
    assert {name.partition(".")[0] for name in moved} == {"policy", "critic", "value_head"}
    model = {"name": trainer.save()}
    again = weights(
        make_trainer(family, "top_layers", model=model, method={"critic_from": "judge"})
    )
    assert all(torch.equal(again[name], weights(trainer)[name]) for name in moved)

    Trainer(make_offline("reward", family)).save("another")
    anew = make_trainer(family, "top_layers", model=model, method={"critic_from": "another"})
    assert all(torch.equal(weights(anew)[n], start[n]) for n in moved if not n.startswith("policy"))


@pytest.mark.parametrize(
    ("family", "tokens", "cause"),
    [
        ("bert", tiny.TOKENS, "kind of model"),
        ("t5", tiny.TOKENS, "kind of model"),
        ("gpt2", [*tiny.SPECIAL, *tiny.TOKENS[:5:-1]], "needs the policy's tokenizer"),
    ],
)
def test_a_critic_that_cannot_read_the_policy_is_refused(
    make_offline, make_trainer, family, tokens, cause
):
    model = {"tokenizer": tiny.tokenizer("$A </s>", tokens)}
    Trainer(make_offline("reward", family, model=model)).save("judge")
    with pytest.raises(UsageError, match=rf"method\.critic_from: .*{cause}"):
        make_trainer(method={"critic_from": "judge"})
