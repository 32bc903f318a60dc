"""Distillation against hand calculations and the plain computation, and where its teacher runs."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from torch import tensor
from torch.testing import assert_close

import jobs
import onetrunk
import plain
import tiny
from driving import VocabularyRows, all_scored, budget, first_update, network, perturb
from onetrunk import Trainer, UsageError, cli
from onetrunk.core.ops.logprobs import token_kl
from onetrunk.core.types import Outputs
from onetrunk.methods.distill import DistillConfig
from onetrunk.methods.online import Experience
from together import assert_same_run, in_processes, job, on, train_each

pytestmark = pytest.mark.rotated


@pytest.fixture
def make_student(make_config, saved_model):
    def make(family="gpt2", way="full", teacher=None, loss="kl", rewards=(), **sections):
        teacher = teacher or tiny.teacher_for(saved_model(family))
        method = {"name": "distill", "teacher": teacher, "loss": loss, "batch_size": 6}
        method["samples_per_prompt"] = 2
        return make_config(family, way, rewards, method=method, **sections)

    return make


def test_the_kl_and_its_gradient_match_a_hand_calculation():
    # The teacher has a spare row, and the student a token that it never draws.
    logits = tensor([[0.5, 0.5, 0.0]]).log().add(3).requires_grad_()
    kl = token_kl(logits, tensor([[1 / 8, 1 / 2, 1 / 8, 1 / 4]]).log() - 1)
    assert kl.item() == pytest.approx(math.log(2))
    (3 * kl).backward()
    assert_close(logits.grad, 1.5 * math.log(2) * tensor([[1.0, -1, 0]]))


def test_the_sampled_loss_matches_a_hand_calculation():
    method = DistillConfig(name="distill", teacher="any", loss="sampled").build()
    mask, old = tensor([[True, True, False]]), tensor([[-1.0, -2.0, math.nan]])
    rollouts = SimpleNamespace(logprobs=old, unrestricted_logprobs=old, mask=mask)
    teacher = tensor([[-3.0, -1.5, 0.0]])
    targets, _ = method.targets(Experience(rollouts, all_scored(old), None, None, None, teacher))
    terms = method.loss(Outputs(old + tensor([[1.0, 2.0, 1.0]]).log()), targets, mask)
    assert_close(terms.loss[mask], tensor([2.0, -1.0]))
    assert_close(terms.logged["teacher_kl"][mask], tensor([2.0, -0.5]))


def distributions(model, sequences):
    texts = zip(sequences.prompts, sequences.responses, strict=True)
    return (torch.cat([plain.forward(model, *text)[0] for text in texts]) / 0.7).log_softmax(-1)


@pytest.mark.rotated(at_most=3)
@pytest.mark.parametrize("loss", ["kl", "sampled"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "t5", "bart"])
@pytest.mark.parametrize("way", tiny.WAYS)
def test_loss_and_gradient_are_the_plain_ones(make_student, saved_model, family, way, loss):
    wider = {"d_model" if family in ("t5", "bart") else "hidden_size": 48}
    teacher = tiny.teacher_for(saved_model(family), **wider, vocab_size=tiny.VOCABULARY + 3)
    sections = {
        "generation": {"temperature": 0.7},
        "optimizer": {"lr": 0, "max_grad_norm": None},
        "memory": {"micro_batch_tokens": 60, "head_tokens": 6},
    }
    trainer = Trainer(make_student(family, way, teacher, loss, **sections))
    perturb(trainer)
    rollouts = trainer.generate()
    own = distributions(trainer.model, rollouts.sequences)
    lead = own - distributions(plain.load(teacher), rollouts.sequences)[:, :-3].detach()
    if loss == "kl":
        objective = kl = (own.exp() * lead).sum(-1).mean()
    else:
        tokens = [token for ids in rollouts.completion_ids for token in ids]
        kl = plain.chosen(lead, tokens).mean()
        objective = plain.chosen(lead.detach() * own, tokens).mean()
    trainable = {n: p for n, p in network(trainer).named_parameters() if p.requires_grad}
    expected = torch.autograd.grad(objective, list(trainable.values()))

    metrics, found = first_update(trainer, rollouts)

    assert metrics["teacher_kl"] == pytest.approx(kl.item(), rel=1e-4)
    assert_close(found, dict(zip(trainable, expected, strict=True)), atol=5e-5, rtol=1e-3)
    assert network(trainer).reference is None and not metrics.keys() & {"reward", "kl"}


@pytest.mark.parametrize("loss", ["kl", "sampled"])
def test_a_perfect_student_has_nothing_to_learn_under_top_k(make_student, saved_model, loss):
    config = make_student(teacher=saved_model("gpt2"), loss=loss, generation={"top_k": 3})
    metrics = Trainer(config).update()
    assert [metrics["teacher_kl"], metrics["grad_norm"]] == pytest.approx([0, 0], abs=1e-4)


def test_evaluation_gives_the_whole_kl_in_either_form(make_student):
    sections = {"data": {"eval": ["ab", "c d e"]}, "generation": {"temperature": 0.7}}
    config = make_student(loss="sampled", evaluation={"generation": {"temperature": 0}}, **sections)
    trainer, seen = Trainer(config), []
    teacher = trainer._training._teacher
    teacher.teach = lambda sequences, teach=teacher.teach: teach(
        seen.append(sequences) or sequences
    )
    found = trainer.evaluate().metrics["eval/teacher_kl"]
    own, other = (
        distributions(model, seen[0])
        for model in (trainer.model, plain.load(config["method"]["teacher"]))
    )
    assert found == pytest.approx((own.exp() * (own - other)).sum(-1).mean().item(), rel=1e-4)


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("way", ["full", "lora"])
def test_logits_exist_a_chunk_at_a_time(make_student, saved_model, way):
    student = saved_model("gpt2", vocab_size=VocabularyRows.WIDE)
    sections = {"model": {"name": student}, "memory": {"head_tokens": 2}}
    trainer = Trainer(make_student("gpt2", way, tiny.teacher_for(student), **sections))
    rollouts = trainer.generate()
    with VocabularyRows() as rows:
        trainer.update(rollouts)
    assert rows.peak <= 2 * 7 < rollouts.mask.sum() / 4


def test_a_run_needs_no_reward_and_names_its_teacher_by_a_relative_path(make_student, capsys):
    config = make_student(data={"eval": ["ab", "cd"]}, run={"dir": "run", "steps": 2})
    Path("jobs").mkdir()
    Path("jobs/teacher").symlink_to(config["method"]["teacher"])
    config["method"]["teacher"] = "teacher"
    Path("jobs/job.yaml").write_text(yaml.safe_dump(config))
    cli.main(["train", "jobs/job.yaml", "--method.teacher.precision", "bf16"])
    assert "teacher_kl" in "".join(capsys.readouterr())
    assert Path("run/best").is_dir() and "teacher_kl" in Path("run/report.html").read_text()
    assert str(Path.cwd()) not in Path("run/model/README.md").read_text()
    assert "reward" not in jobs.lines("run/samples.jsonl")[-1]

    other = tiny.teacher_for(config["model"]["name"], n_layer=1)
    with pytest.raises(UsageError, match=r"method\.teacher\.model: is another model"):
        teacher = {"model": other, "precision": "bf16"}
        onetrunk.train(jobs.changed(config, method={"teacher": teacher}), resume=True)


def test_rewards_only_evaluate(make_student):
    calls = []

    def counted(completions):
        calls.append(len(completions))
        return [1.0] * len(completions)

    trainer = Trainer(make_student(rewards=[counted], data={"eval": ["ab", "cd"]}))
    trainer.update()
    assert trainer.evaluate().metrics["eval/reward"] == 1 and calls == [2]
    with pytest.raises(UsageError, match="does not learn from scores"):
        trainer.update(trainer.generate(), [1.0] * 6)


def test_the_head_shares_the_teachers_memory_and_has_no_blocks(make_student):
    trainer = Trainer(make_student())
    teacher = trainer._training._teacher
    whole, head = (
        {weight.data_ptr() for weight in model.parameters()}
        for model in (teacher._model.built.network, teacher._head)
    )
    assert head < whole and len(head) == 4  # two tables and a norm
    assert "teacher's head" not in budget(trainer).forecast.peaks.parts


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_a_quantised_teacher_teaches_nearly_the_same(make_student, saved_model, quantization):
    name = tiny.teacher_for(saved_model("llama"), hidden_size=64)
    teachers = name, {"model": name, "quantization": quantization}
    whole, rounded = (Trainer(make_student("llama", teacher=t)).update() for t in teachers)
    assert 0 < abs(rounded["teacher_kl"] / whole["teacher_kl"] - 1) < 0.1


@pytest.mark.full
@pytest.mark.parametrize("loss", ["kl", "sampled"])
@pytest.mark.parametrize(("engine", "device"), [("ddp", "cpu"), ("fsdp", "cpu"), ("fsdp", None)])
def test_processes_share_a_teacher_or_shard_it(saved_model, engine, device, loss):
    config = job("distill", saved_model("gpt2"), method={"loss": loss})
    config["method"]["teacher"] = {"model": config["method"]["teacher"], "device": device}
    train_each({"alone": config})
    in_processes(2, train_each, {"two": on(engine, config)})
    assert_same_run("two", "alone")


def test_a_teacher_that_cannot_read_the_students_tokens_is_refused(make_student, saved_model):
    tiny.model("gpt2").save_pretrained("other")
    tiny.tokenizer(tokens=[*tiny.SPECIAL, *reversed(tiny.TOKENS[6:])]).save_pretrained("other")
    faults = {
        "other": "has another tokenizer, in which 'a' is not token 6",
        saved_model("t5"): "is not of the same kind",
        saved_model("gpt2", n_positions=16): "exceed the model's context of 16",
    }
    for teacher, message in faults.items():
        with pytest.raises(UsageError, match=f"method.teacher: .*{message}"):
            Trainer(make_student(teacher=teacher))
    short = saved_model("gpt2", n_positions=24)
    with pytest.raises(UsageError, match=r"method\.teacher: .*context of 24"):
        Trainer(make_student(teacher=short, data={"train": ["a"], "eval": ["a" * 40]}))


def test_a_teacher_that_ends_with_another_token_is_pointed_out(make_student, warnings):
    tiny.model("gpt2", eos_token_id=4).save_pretrained("other")
    tiny.chat_tokenizer(eos_token=tiny.TOKENS[4]).save_pretrained("other")
    Trainer(make_student(teacher="other", generation={"stop_ids": [4]}))
    assert not warnings()
    Trainer(make_student(teacher="other"))
    assert warnings()[0].endswith("Set generation.stop_ids to [4].")
