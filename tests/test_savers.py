"""Checkpointing, quantisation, the 8-bit optimizer and offload."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

import plain
import tiny
from driving import first_gradient, network, perturb, step, weights
from learning import gap_closed, share_of_vowels, task
from onetrunk import Trainer, UsageError
from onetrunk.cli import main
from onetrunk.engine.memory import offload

pytestmark = pytest.mark.rotated

NLPO = {"name": "nlpo", "mask": {"top_k": 9, "refresh_every": 1}}
EVERYTHING = ["rewards", "reference", "mask_policy", "optimizer"]
WIDER = {"gpt2": {"n_embd": 64}, "llama": {"hidden_size": 64}, "t5": {"d_model": 64}}


class SavedBytes(torch.autograd.graph.saved_tensors_hooks):
    def __init__(self):
        self.sizes = []
        super().__init__(self._note, lambda tensor: tensor)

    def __enter__(self):
        super().__enter__()
        return self

    def _note(self, tensor):
        self.sizes.append(tensor.nbytes)
        return tensor


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize("way", tiny.WAYS)
@pytest.mark.parametrize(
    ("family", "precision"),
    [("gpt2", "fp32"), ("t5", "fp32"), ("bart", "bf16"), ("gemma2", "bf16")],
)
def test_checkpointing_changes_nothing_but_what_is_kept(make_trainer, family, precision, way):
    def run(checkpointing):
        trainer = make_trainer(
            family,
            way,
            model={"precision": precision},
            method={"critic": "separate"},
            memory={"checkpointing": checkpointing},
        )
        perturb(trainer)
        rollouts = trainer.generate()
        with SavedBytes() as saved:
            return rollouts.completion_ids, first_gradient(trainer, rollouts), sum(saved.sizes)

    (ids, gradient, kept), (same_ids, same_gradient, less) = run(False), run(True)
    assert ids == same_ids and less < 0.6 * kept
    assert_close(same_gradient, gradient)


@pytest.mark.parametrize(("name", "family"), [("sft", "t5"), ("reward", "bert"), ("reward", "t5")])
def test_offline_methods_checkpoint_too(make_offline, name, family):
    def run(checkpointing):
        trainer = Trainer(make_offline(name, family, memory={"checkpointing": checkpointing}))
        with SavedBytes() as saved:
            return first_gradient(trainer), sum(saved.sizes)

    (gradient, kept), (same_gradient, less) = run(False), run(True)
    assert less < 0.5 * kept
    assert_close(same_gradient, gradient)


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("quantization", "dtype"), [("nf4", torch.uint8), ("int8", torch.int8)])
@pytest.mark.parametrize("family", WIDER)
def test_adapters_train_on_quantised_weights(
    make_trainer, saved_model, family, quantization, dtype, precision
):
    base = saved_model(family, **WIDER[family])
    model = {"name": base, "quantization": quantization, "precision": precision}
    trainer = make_trainer(family, "lora", model=model, method=NLPO)
    assert all(trainer.fast_paths.values())
    before = weights(trainer)
    packed = [name for name, weight in before.items() if weight.dtype == dtype]
    assert len(packed) >= 12
    metrics = [step(trainer) for _ in range(2)]
    assert abs(metrics[0]["kl"]) < 0.02 and metrics[1]["updates"] == 4
    assert all(torch.equal(weights(trainer)[name], before[name]) for name in packed)
    exported = plain.load(base, trainer.save("saved"))
    assert any(p.any() for name, p in exported.named_parameters() if "lora_B" in name)


def test_4bit_layers_stay_differentiable_on_a_cpu_with_bf16_instructions(
    make_trainer, saved_model, monkeypatch
):
    def gradient(has_them):
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: has_them)
        model = {"name": saved_model("llama", hidden_size=64), "quantization": "nf4"}
        return first_gradient(make_trainer(way="lora", model=model))

    assert_close(gradient(True), gradient(False), atol=0, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_a_quantised_policy_learns(make_trainer, quantization):
    model = {"quantization": quantization}
    trainer = make_trainer("llama", "lora", [share_of_vowels], model=model, **task(1e-2))
    assert gap_closed(trainer, steps=25) >= 0.5


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_quantised_reward_model_is_saved_as_it_scores(make_offline, family, quantization):
    model, ids = {"quantization": quantization}, torch.tensor([[2, 9, 8, 7, 1]])
    sections = {"method": {"zero_point": "none"}, "optimizer": {"lr": 1e-2, "schedule": "constant"}}
    trainer = Trainer(make_offline("reward", family, "lora", model=model, **sections))
    for _ in range(3):
        trainer.update()
    exported = AutoModelForSequenceClassification.from_pretrained(trainer.save("judge"))
    # In training, int8 rounds the activations too. For inputs of -1, 0 and 1 that changes nothing.
    path = {"gpt2": "transformer.h.0.mlp.c_proj", "bert": "bert.encoder.layer.0.output.dense"}[
        family
    ]
    signs = torch.randn(5, trainer.model.get_submodule(path).in_features).sign()
    assert_close(
        *(m.get_submodule(path)(signs) for m in (exported, trainer.model)), atol=1e-4, rtol=0
    )
    if quantization == "nf4":
        assert_close(exported(ids).logits, trainer.model(ids).logits, atol=1e-4, rtol=0)


def test_a_reward_and_a_model_in_use_can_be_quantised(make_offline, make_trainer, capsys):
    Trainer(make_offline("reward", "bert")).save("judge")
    rewards = [{"model": "judge"}, {"model": "judge", "quantization": "int8"}]
    trainer = make_trainer("llama", "lora", rewards)
    exact, rounded = trainer.score(trainer.generate()).by_name.values()
    assert exact != rounded == pytest.approx(exact, abs=0.1)
    main(["generate", str(trainer.save("tuned")), "so", "--model.quantization", "nf4"])
    assert capsys.readouterr().out.strip()


def test_a_changed_base_is_saved_unquantised(make_trainer):
    model = {"quantization": "nf4", "load_kwargs": {"rms_norm_eps": 1e-3}}
    trainer, ids = make_trainer("llama", "lora", model=model), torch.tensor([[2, 9, 8]])
    step(trainer)
    folder = trainer.save("saved")
    exported = plain.load(folder / "adapter_base", folder)
    assert_close(exported(ids).logits, trainer.model(ids).logits, atol=1e-4, rtol=0)


def test_the_8bit_optimizer_follows_adamw_with_a_quarter_of_the_state(make_offline, saved_model):
    def run(name):
        model = {"name": saved_model("gpt2", n_embd=64)}
        config = make_offline("sft", model=model, optimizer={"name": name}, run={"steps": 10})
        trainer = Trainer(config)
        loss = [trainer.update()["loss"] for _ in range(10)]
        state = trainer._training.runner.engine._optimizer.state
        own = state[trainer.model.transformer.h[0].mlp.c_fc.weight].values()
        return loss, sum(value.nbytes for value in own if torch.is_tensor(value))

    (expected, whole), (found, small) = run("adamw"), run("adamw_8bit")
    assert found == pytest.approx(expected, rel=0.03) and small < 0.3 * whole


@pytest.fixture
def distant_host(monkeypatch):
    """On the host a tensor is complex: a pass cannot use it there, and the way back is exact."""
    monkeypatch.setattr(offload, "to_host", lambda tensor: tensor.to(torch.complex64))
    monkeypatch.setattr(offload, "to_device", lambda tensor, _device: tensor.real.contiguous())


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("way", tiny.WAYS)
def test_offload_changes_nothing(make_offline, make_trainer, distant_host, way):
    Trainer(make_offline("reward", "bert")).save("judge")
    sections = {"rewards": [{"model": "judge"}], "method": NLPO, "data": {"eval": tiny.PROMPTS}}
    staying = make_trainer(way=way, **sections)
    moving = make_trainer(way=way, memory={"offload": EVERYTHING}, **sections)
    for _ in range(3):
        assert step(moving) == step(staying)
    assert moving.evaluate().metrics == staying.evaluate().metrics
    assert_close(moving.model.state_dict(), staying.model.state_dict(), atol=0, rtol=0)


def test_what_is_offloaded_is_on_the_device_only_while_it_works(
    make_offline, make_trainer, distant_host, caplog
):
    Trainer(make_offline("reward", "bert")).save("judge")
    trainer = make_trainer(
        rewards=[{"model": "judge"}], method=NLPO, memory={"offload": EVERYTHING}
    )
    assert "saves nothing on a CPU" in caplog.text
    net, optimizer = network(trainer), trainer._training.runner.engine._optimizer
    judge = trainer._training._scorer.scorer_models[0]._classifier.model
    parts = {"reference": net.reference, "mask_policy": net.mask_policy, "rewards": judge}
    seen, state_shares = set(), []

    def note(*_):
        here = (
            n for n, part in parts.items() if not any(p.is_complex() for p in part.parameters())
        )
        seen.add((torch.is_grad_enabled(), *here))

    def note_state(*_):
        moments = [state["exp_avg"] for state in optimizer.state.values() if state]
        here = sum(moment.numel() for moment in moments if not moment.is_complex())
        state_shares.append(here / sum(p.numel() for p in trainer.model.parameters()))

    for module in (net, judge):
        module.register_forward_pre_hook(note)
    net.register_forward_pre_hook(note_state)
    optimizer.register_step_post_hook(note_state)
    step(trainer)
    step(trainer)
    assert seen == {(True,), *((False, name) for name in parts)}
    assert 0 < max(state_shares) < 0.25


def test_offloading_what_the_job_lacks_is_pointed_out(make_trainer, caplog):
    make_trainer(way="lora", memory={"offload": EVERYTHING})
    assert "nothing to move for rewards, reference, mask_policy" in caplog.text


def test_the_8bit_optimizer_can_be_offloaded(make_offline, saved_model):
    def trained(offloaded):
        sections = {"optimizer": {"name": "adamw_8bit"}, "memory": {"offload": offloaded}}
        model = {"name": saved_model("gpt2", n_embd=64)}
        trainer = Trainer(make_offline("sft", model=model, run={"steps": 2}, **sections))
        return [trainer.update() for _ in range(2)], weights(trainer)

    assert_close(trained(["optimizer"]), trained([]), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"quantization": "nf4"}}, "quantised weights cannot train. Set model.lora"),
        ({"model": {"quantization": "nf4", "random_init": True}}, "applies to stored weights"),
        ({"rewards": [{"model": "judge", "device": "gpu"}]}, "should be cpu, cuda or a GPU"),
        ({"rewards": [{"model": "judge", "device": "cuda:63"}]}, "this machine has no cuda:63"),
        ({"memory": {"offload": ["critic"]}}, "memory.offload"),
    ],
)
def test_what_cannot_work_is_refused(make_offline, make_trainer, sections, message):
    Trainer(make_offline("reward", "bert")).save("judge")
    with pytest.raises(UsageError, match=message):
        make_trainer(**sections)


@pytest.mark.parametrize(
    "sections", [{"model": {"quantization": "int8"}}, {"optimizer": {"name": "adamw_8bit"}}]
)
def test_a_missing_extra_is_named(make_trainer, monkeypatch, sections):
    monkeypatch.setattr("onetrunk.core.versions.installed_version", lambda _name: None)
    with pytest.raises(UsageError, match='pip install "bitsandbytes>='):
        make_trainer(way="lora", **sections)
