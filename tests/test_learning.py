"""Every method learns a toy task, on three seeds: to write vowels, or to tell them apart."""

import random

import pytest

import learning
import tiny
from jobs import changed
from onetrunk import Trainer
from onetrunk.config.schema import METHODS

GROUPS = {"samples_per_prompt": 4}
ONLINE = {
    "ppo": {},
    "nlpo": {"mask": {"top_p": 0.9, "min_tokens": 1}},
    "a2c": {"batch_size": 32, "whiten_advantages": True},
    "trpo": {"max_kl": 0.1, "cg_steps": 3, "update_epochs": 1},
    "grpo": GROUPS,
    "gspo": GROUPS | {"name": "grpo", "loss": "gspo"},
    "cispo": GROUPS | {"name": "grpo", "loss": "cispo"},
    "rloo": GROUPS,
    "reinforce_pp": {},
    "rft": GROUPS,
}
_CHARACTERS = tiny.TOKENS[len(tiny.SPECIAL) :]
OFFLINE = ("sft", "reward", "dpo", "kto", "ilql")
assert {*ONLINE, *OFFLINE, "distill"} >= METHODS.keys()

pytestmark = [pytest.mark.parametrize("seed", [0, 1, 2]), pytest.mark.rotated]


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize("name", ONLINE)
def test_an_online_method_learns(make_trainer, name, seed):
    task = learning.task(3e-3, seed, **{"name": name} | ONLINE[name])
    if name == "rft":
        del task["method"]["kl"]
    trainer = make_trainer(rewards=[learning.share_of_vowels], **task)
    assert learning.gap_closed(trainer, 25) > 0.8


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("loss", ["kl", "sampled"])
def test_a_student_nears_its_teacher(make_trainer, saved_model, loss, seed):
    teacher = tiny.teacher_for(saved_model("gpt2"))
    task = learning.task(3e-3, seed, name="distill", loss=loss, teacher=teacher)
    del task["method"]["kl"]
    trainer = make_trainer(rewards=[], **task)
    before = trainer.evaluate().metrics["eval/teacher_kl"]
    for _ in range(25):
        trainer.update()
    assert trainer.evaluate().metrics["eval/teacher_kl"] < before * 2 / 3


def rows_for(name, count, seed):
    """Random prompts, and responses of two random tokens, except that SFT is shown only vowels.

    Any but the special ones may come, since DPO gives no signal for a token that it never sees.
    """
    draw = random.Random(seed)
    prompts = ["".join(draw.choices("abcdefgh", k=draw.randint(1, 4))) + "?" for _ in range(count)]

    def text(letters="aeiou" if name == "sft" else _CHARACTERS):
        return "".join(draw.choices(letters, k=2))

    def vowels(text):
        return sum(map(text.count, "aeiou"))

    if name in ("sft", "ilql"):
        texts = [(prompt, text()) for prompt in prompts]
        return [{"prompt": p, "completion": t, "reward": vowels(t)} for p, t in texts]
    if name == "kto":
        texts = [(prompt, draw.choice([text("aeiou"), text()])) for prompt in prompts]
        return [{"prompt": p, "completion": t, "label": vowels(t) == 2} for p, t in texts]
    pairs = [(prompt, *sorted([text(), text()], key=vowels)) for prompt in prompts]
    return [{"prompt": p, "chosen": b, "rejected": a} for p, a, b in pairs if vowels(a) < vowels(b)]


@pytest.mark.rotated(at_most=1)
def test_a_reward_model_learns(make_offline, seed):
    data = {
        "train": rows_for("reward", 4000, seed),
        "eval": rows_for("reward", 200, -1),
    }
    sections = {"optimizer": {"lr": 5e-3}, "run": {"seed": seed, "steps": 100}}
    trainer = Trainer(make_offline("reward", data=data, **sections))
    for _ in range(trainer.steps):
        trainer.update()
    assert trainer.evaluate().metrics["eval/accuracy"] > 0.85


TAUGHT = {
    "sft": {"run": {"steps": 45}},
    "dpo": {"run": {"steps": 140}, "method": {"batch_size": 32, "kl": {"coef": 1}}},
    "simpo": {
        "run": {"steps": 140},
        "method": {"batch_size": 32, "loss": "simpo", "target_margin": 4},
    },
    "kto": {"run": {"steps": 60}, "method": {"batch_size": 32, "kl": {"coef": 0.3}}},
    "ilql": {
        "run": {"steps": 150},
        "method": {"batch_size": 32, "awac_coef": 0.1},  # there is nothing to imitate
        "generation": {"guidance": 16},
        "optimizer": {"lr": 3e-3, "value_head_lr_scale": 2},
    },
}


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("name", TAUGHT)
def test_an_offline_method_learns(make_offline, name, seed):
    config = make_offline(
        "dpo" if name == "simpo" else name,
        rewards=[learning.share_of_vowels],
        data={"train": rows_for(name, 4000, seed), "eval": rows_for(name, 100, -1)},
        generation={"max_new_tokens": 2, "min_new_tokens": 2},
        optimizer={"lr": 5e-3},
        run={"seed": seed},
    )
    trainer = Trainer(changed(config, **TAUGHT[name]))
    assert learning.gap_closed(trainer, trainer.steps) > 0.8
