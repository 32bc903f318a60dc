"""Plans: what they predict, what they choose, and when they refuse."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM

import tiny
from driving import allocated, budget, network, step, weights
from onetrunk import Trainer, UsageError
from onetrunk.cli import main
from onetrunk.config.load import load_config
from onetrunk.core.types import Extent, Sequences
from onetrunk.engine.config import MemoryConfig
from onetrunk.engine.memory import hardware
from onetrunk.engine.memory.planner import Planner
from onetrunk.training.setup import plan_training

pytestmark = pytest.mark.rotated

GIB = 2**30
LENGTH = [{"metric": "length"}]
MEDIUM = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 12,
    "vocab_size": 32000,
    "max_position_embeddings": 1024,
}


@pytest.fixture
def medium(make_config):
    """A job for a model of 250M weights, of which there is only the config."""
    tiny.config("llama", **MEDIUM).save_pretrained("medium")
    tiny.tokenizer().save_pretrained("medium")

    def make(way="full", model=(), **sections):
        sizes = {"rollouts": 64, "batch_size": 32} | sections.pop("method", {})
        return make_config(
            way=way,
            rewards=sections.pop("rewards", LENGTH),
            model={"name": "medium", **dict(model)},
            data={"train": ["a" * 499]},
            method=sizes,
            generation={"max_new_tokens": 50},
            **sections,
        )

    return make


def planned(config, device="cuda", processes=1):
    return plan_training(load_config(config), device, processes)


def work_bytes(trainer, phase):
    forecast = budget(trainer).forecast
    return forecast.phases[phase].device - sum(forecast.peaks.parts.values())


def own_bytes(*modules, besides=None):
    shared = set(besides.parameters()) if besides else set()
    return sum(p.nbytes for p in {p for m in modules for p in m.parameters()} - shared)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("way", tiny.WAYS)
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_the_weights_are_counted_as_they_are_loaded(make_trainer, family, way, precision):
    method = {"name": "nlpo", "mask": {"top_k": 5}}
    trainer = make_trainer(family, way, model={"precision": precision}, method=method)
    step(trainer)
    net, parts = network(trainer), budget(trainer).forecast.peaks.parts
    buffers = sum(buffer.nbytes for buffer in net.policy.buffers())
    assert (
        parts.get("frozen weights", 0) + parts["trainable weights"]
        == own_bytes(net.policy) + buffers
    )
    assert parts.get("reference", 0) == own_bytes(net.reference, besides=net.policy)
    assert parts["mask_policy"] == own_bytes(net.mask_policy, besides=net.policy)
    state = trainer._training.runner.engine._optimizer.state
    trained = [p for p in net.policy.parameters() if p.requires_grad]
    assert parts["optimizer"] == sum(2 * state[p]["exp_avg"].nbytes for p in trained)


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
@pytest.mark.parametrize(("family", "width"), [("gpt2", "n_embd"), ("t5", "d_model")])
def test_quantised_weights_are_counted(make_trainer, saved_model, family, width, quantization):
    model = {"name": saved_model(family, **{width: 128}), "quantization": quantization}
    trainer = make_trainer(way="lora", model=model)
    frozen = sum(p.nbytes for p in trainer.model.parameters() if not p.requires_grad)
    assert frozen <= budget(trainer).forecast.peaks.parts["frozen weights"] < 1.04 * frozen


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("way", tiny.WAYS)
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mixtral", "t5", "bart"])
def test_activations_are_predicted_from_a_few_tokens(make_trainer, family, way, checkpointing):
    trainer = make_trainer(family, way, memory={"checkpointing": checkpointing})
    policy = trainer._training.runner
    sequences = Sequences([[7] * 70], [[8] * 20], torch.ones(1, 20, dtype=torch.bool))

    class States:
        def run(self, network):
            return network.policy.response_states(sequences)

    policy.engine.forward(States())  # the first pass also makes room for the embedding's gradient
    _, kept = allocated(lambda: policy.engine.forward(States()))
    footprint, extent = budget(trainer).forecast.job.model, Extent(70, 20, 89, 89)
    predicted = footprint.learning(extent, False, checkpointing).kept
    assert predicted == pytest.approx(kept, rel=0.02, abs=4096)
    with torch.no_grad():
        peak, _ = allocated(lambda: policy.engine.forward(States()))
    merged_experts = footprint.weights.unpacked / 2  # the other half is their gradient
    assert footprint.reading(extent, False) + merged_experts == pytest.approx(peak, rel=0.1)


def test_short_prompts_make_room_for_more_logits(make_trainer, saved_model):
    trainer = make_trainer(
        model={"name": saved_model("gpt2", vocab_size=20_000)},
        data={"train": ["a" * 85] + ["a"] * 31, "held_out": 0},
        method={"rollouts": 32},
        memory={"sampling_tokens": 288},
    )
    peak, _ = allocated(trainer.generate)
    assert peak <= work_bytes(trainer, "sampling") < 2 * peak


@pytest.mark.parametrize("vocabulary", [8000, 9000])
@pytest.mark.parametrize("head_tokens", [8, 64])
def test_the_update_is_predicted_where_the_head_is_most_of_it(
    make_trainer, saved_model, head_tokens, vocabulary
):
    trainer = make_trainer(
        model={"name": saved_model("gpt2", vocab_size=vocabulary, n_embd=64)},
        data={"train": ["abc"]},
        generation={"min_new_tokens": 10},
        memory={"head_tokens": head_tokens, "micro_batch_tokens": 28},
    )
    step(trainer)
    rollouts = trainer.generate()
    peak, _ = allocated(lambda: trainer.update(rollouts))
    assert peak <= work_bytes(trainer, "update") < 1.4 * peak


def test_a_reward_model_is_planned_for_the_uncut_prompt(make_offline, make_trainer):
    Trainer(make_offline("reward", "bert")).save("judge")
    data = {"train": ["a" * 80], "max_prompt_tokens": 4}
    trainer = make_trainer(rewards=[{"model": "judge"}], data=data)
    rollouts = trainer.generate()
    peak, _ = allocated(lambda: trainer.score(rollouts))
    assert peak <= work_bytes(trainer, "rewards") < 2 * peak


def test_a_gpu_in_fp32_has_no_fused_attention_for_grouped_queries(medium):
    def kept(device):
        config = medium(model={"precision": "fp32"}, memory={"limit": "80GiB"})
        footprint = planned(config, device).forecast.job.model
        return footprint.learning(Extent(999, 1, 1000, 1000), False, False).kept

    assert kept("cuda") - kept("cpu") >= 12 * 4 * 1000**2 * 4  # layers, heads, scores, bytes


def test_a_class_of_the_users_own_is_planned(make_trainer):
    class OwnConfig(LlamaConfig):
        model_type = "own"

    class Own(LlamaForCausalLM):
        config_class = OwnConfig

    model = Own(OwnConfig(vocab_size=tiny.VOCABULARY, **tiny.FAMILIES["llama"]))
    assert step(make_trainer(model={"name": model, "tokenizer": tiny.tokenizer()}))["updates"] == 4


def test_a_model_that_cannot_be_traced_still_trains(make_trainer, monkeypatch, caplog):
    traced = work_bytes(make_trainer(), "update")
    monkeypatch.setattr("onetrunk.model.footprint.tracing.Hollow._note", None)
    trainer = make_trainer()
    assert step(trainer)["updates"] == 4 and caplog.text.count("cannot be traced") == 1
    assert work_bytes(trainer, "update") == pytest.approx(traced, rel=0.5)


def test_the_cache_by_hand(make_trainer):
    footprint = budget(make_trainer("llama")).forecast.job.model
    keys_and_values = 2 * 3 * (2 * 8) * 4  # of 3 layers with 2 heads of 8, in fp32
    assert footprint.cache(Extent(900, 100, 1000, 1000)) == pytest.approx(
        1000 * keys_and_values, rel=0.05
    )


def test_less_memory_gives_up_speed_in_order_and_always_fits(medium):
    forecast = planned(medium(method={"name": "nlpo"}, memory={"limit": "200GiB"})).forecast
    assert not forecast.plan.checkpointing and not forecast.plan.offload
    assert forecast.plan.sampling_tokens == 64 * 550
    plans = []
    for limit in range(forecast.peak_bytes, 0, -GIB // 4):
        smaller = Planner(
            forecast.job, MemoryConfig(), replace(forecast.hardware, limit=limit)
        ).best()
        if not smaller.fits:
            break
        assert smaller.peak_bytes <= limit
        plans.append(smaller.plan)
    assert plans[0] == forecast.plan
    assert plans[1].micro_batch_tokens < plans[0].micro_batch_tokens
    assert (plans[1].checkpointing, "optimizer" in plans[1].offload) == (False, False)
    assert plans[-1].checkpointing and "optimizer" in plans[-1].offload
    assert smaller.needed_bytes > limit  # the leanest plan is what it gave up on


@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_memory_that_buys_no_speed_is_left_alone(medium, device):
    def peak(limit, rollouts):
        config = medium(method={"rollouts": rollouts}, memory={"limit": limit})
        forecast = planned(config, device).forecast
        return forecast.in_use_bytes - forecast.hardware.in_use

    assert (
        peak("200GiB", 1024)
        == peak("2000GiB", 1024)
        == pytest.approx(peak("2000GiB", 8192), rel=0.02)
    )


def test_a_slightly_shorter_prompt_makes_no_room_for_another_row(medium):
    def update(*lengths):
        config = medium(memory={"limit": "80GiB", "micro_batch_tokens": 1090})
        config["generation"]["min_new_tokens"] = 50
        config["data"]["train"] = ["a" * length for length in lengths]
        return planned(config).forecast.phases["update"].device

    assert update(499) == update(499, 498) < update(499, 400)


def test_what_is_set_by_hand_stays(medium):
    memory = {
        "sampling_tokens": 1234,
        "micro_batch_tokens": 777,
        "head_tokens": 33,
        "cache_frozen": False,
        "checkpointing": True,
        "offload": ["optimizer"],
    }
    report = planned(medium("top_layers", memory={"limit": "80GiB", **memory})).report()
    assert json.loads(json.dumps(report))["settings"] == memory


def test_frozen_work_is_kept_while_it_fits(medium):
    def caches(rollouts):
        config = medium("top_layers", method={"rollouts": rollouts}, memory={"limit": "8GiB"})
        return planned(config).forecast.plan.cache_frozen

    assert caches(64) and not caches(16384)


@pytest.mark.full
def test_host_memory_counts(medium):
    tight = {"limit": "4GiB"}
    forecast = planned(medium(memory=tight)).forecast
    assert forecast.fits and "optimizer" in forecast.plan.offload
    host = forecast.phases["update"].host - forecast.hardware.host_in_use
    assert host > forecast.peaks.parts["optimizer"]
    verdict = planned(
        medium(memory=tight | {"host_limit": forecast.hardware.host_in_use + 2 * GIB})
    )
    assert not verdict.forecast.fits and verdict.refusal.startswith("memory.host_limit")


@pytest.mark.full
def test_a_reward_model_counts_on_its_own_device(medium):
    tiny.config("bert", **MEDIUM, num_labels=1).save_pretrained("judge")
    tiny.tokenizer().save_pretrained("judge")

    def forecast(*rewards):
        return planned(medium("lora", rewards=rewards, memory={"limit": "80GiB"})).forecast

    without = forecast(*LENGTH)
    here, host, other = (
        forecast({"model": "judge", "device": d}) for d in ("cuda:0", "cpu", "cuda:1")
    )
    size = here.peaks.parts["other models"]
    assert size == pytest.approx(2 * 186e6, rel=0.01)
    assert (
        here.in_use_bytes - size == host.in_use_bytes == other.in_use_bytes == without.in_use_bytes
    )
    assert (
        host.host_bytes - host.hardware.host_in_use
        > without.host_bytes - without.hardware.host_in_use + size
    )


@pytest.mark.full
def test_each_engine_shards_what_it_says(medium):
    def parts(**distributed):
        config = medium(memory={"limit": "80GiB"}, distributed=distributed)
        found = planned(config, processes=4 if distributed else 1).forecast.peaks.parts
        return [found.get(name, 0) for name in ("trainable weights", "gradients", "optimizer")]

    size = parts()[0]
    assert parts() == [size, 0, 2 * size]
    assert parts(engine="ddp") == [size, size, 2 * size]
    assert parts(zero_stage=2) == [size, 0, 3 * size // 4]  # with a copy of its part
    assert parts(engine="fsdp") == [size // 4, 0, size // 2]
    assert parts(zero_stage=3) == [size // 4, size // 4, size // 2]


@pytest.mark.parametrize("sharded", [{"engine": "fsdp"}, {"zero_stage": 3}], ids=str)
def test_sharding_over_two_processes_lowers_the_planned_peak(medium, sharded):
    def peak(distributed):
        memory = {"limit": "80GiB", "micro_batch_tokens": 550, "sampling_tokens": 550}
        config = medium(memory=memory, distributed=distributed)
        return planned(config, processes=2).forecast.peak_bytes

    assert peak(sharded) < 0.85 * peak({"engine": "ddp"})


def test_auto_shards_only_what_does_not_fit_whole(medium):
    def plan(limit):
        forecast = planned(medium(memory={"limit": limit}), processes=8).forecast
        assert forecast.fits
        return forecast.plan

    assert plan("80GiB").engine == "ddp"
    assert plan("4GiB").engine == "fsdp"


@pytest.mark.full
def test_a_job_that_cannot_fit_is_refused_before_loading_with_what_would(medium):
    limit = planned(medium(), "cpu").forecast.hardware.in_use + 2 * GIB
    with pytest.raises(
        UsageError, match=r"memory.limit: the job needs \d\.\d\d GiB on cpu"
    ) as error:
        Trainer(medium(memory={"limit": limit}))  # there are no weights to load
    lines = {line[24:]: line[:24].split() for line in str(error.value).splitlines()[2:]}
    assert lines["--model.lora.rank 16"][2] == lines["--model.top_layers 2"][2] == "fits"
    assert lines["--model.precision bf16"][2:] == ["too", "much"]
    Path("job.yaml").write_text(yaml.safe_dump(medium(memory={"limit": limit})))
    for flags, (_, _, verdict, *_) in lines.items():
        assert planned(load_config("job.yaml", flags.split()), "cpu").forecast.fits == (
            verdict == "fits"
        )


@pytest.mark.full
def test_a_refusal_names_settings_by_hand_and_more_devices(medium):
    memory = {"limit": "4GiB", "micro_batch_tokens": 100_000, "offload": []}
    alternatives = planned(medium(memory=memory)).alternatives
    assert alternatives["--memory.micro_batch_tokens auto --memory.offload auto"].fits
    assert any(
        "--distributed.processes" in change and other.fits for change, other in alternatives.items()
    )


@pytest.mark.full
def test_two_limits_give_the_same_run(make_trainer, saved_model, monkeypatch):
    monkeypatch.setattr(
        "onetrunk.training.planning.hardware_for",
        lambda memory, device, *_: hardware.Hardware(device, memory.limit, 0),
    )

    def trainer(limit):
        return make_trainer(
            model={"name": saved_model("gpt2", vocab_size=5000)},
            method={"name": "nlpo", "mask": {"top_k": 50}, "rollouts": 24, "batch_size": 12},
            optimizer={"eps": 1e-4},
            memory={"limit": limit},
        )

    roomy = trainer("1GiB")
    forecast = budget(roomy).forecast
    tight = trainer(Planner(forecast.job, MemoryConfig(), forecast.hardware).leanest().needed_bytes)
    plans = budget(tight).plan, budget(roomy).plan
    for key in ("sampling_tokens", "micro_batch_tokens", "head_tokens"):
        assert getattr(plans[0], key) < getattr(plans[1], key)
    for _ in range(2):
        rollouts = [one.generate() for one in (roomy, tight)]
        assert rollouts[0].completion_ids == rollouts[1].completion_ids
        roomy.update(rollouts[0])
        tight.update(rollouts[1])
    assert_close(weights(tight), weights(roomy), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("membership", "folder", "files", "droppable"),
    [
        ("0::/pod/job", "pod", ("memory.max", "memory.current"), "inactive_file"),
        ("0::/not/mounted", "", ("memory.max", "memory.current"), "inactive_file"),
        (
            "5:cpu:/\n4:memory:/job",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_inactive_file",
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, membership, folder, files, droppable):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    for name, text in zip(
        (*files, "memory.stat"), ("9000", "5000", f"{droppable} 700"), strict=True
    ):
        (group / name).write_text(f"{text}\n")
    assert hardware.free_host_bytes(tmp_path) == 9000 - 5000 + 700
    (group / files[0]).write_text("max\n")
    assert hardware.free_host_bytes(tmp_path) > 2**20


@pytest.mark.parametrize(("text", "size"), [("6GiB", 6 * GIB), ("1.5 GB", 1.5e9), (2**31, 2**31)])
def test_sizes(text, size):
    assert MemoryConfig(limit=text).limit == size


@pytest.mark.parametrize("size", [6, "6", "-1GiB", "lots", 0.5, True, None, [], float("inf")])
def test_what_is_no_size(make_config, size):
    with pytest.raises(UsageError, match=r"memory.limit: "):
        load_config(make_config(memory={"limit": size}))


@pytest.mark.full
def test_the_command(medium, capsys):
    Path("job.yaml").write_text(yaml.safe_dump(medium()))
    main(["plan", "job.yaml", "--memory.limit", "80GiB", "--device", "cuda", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["fits"] and report["precision"] == "bf16" and report["limit_bytes"] == 80 * GIB
    assert max(phase["bytes"] for phase in report["phases"].values()) <= report["peak_bytes"]

    main(["plan", "job.yaml", "--memory.limit=1GiB"])
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("sampling", "It does not fit", "--model.lora.rank 16"))
    assert not Path("runs").exists()


@pytest.mark.full
def test_a_run_never_counts_on_more_than_is_free(medium, monkeypatch):
    monkeypatch.setattr(hardware, "free_host_bytes", lambda: GIB)
    assert planned(medium(memory={"limit": "80GiB"}), "cpu").forecast.fits
    for memory in ({}, {"limit": "80GiB"}):
        with pytest.raises(UsageError, match="at its leanest"):
            Trainer(medium(memory=memory))


@pytest.mark.full
@pytest.mark.hub
def test_a_head_that_is_untied_only_in_the_stored_weights_counts(make_trainer):
    trainer = make_trainer(model={"name": "google/flan-t5-small"}, generation={"stop_ids": []})
    assert budget(trainer).forecast.peaks.parts["trainable weights"] == own_bytes(trainer.model)


def test_a_device_that_is_absent_needs_a_limit(medium, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UsageError, match="Say how much memory it has"):
        planned(medium())


@pytest.mark.parametrize("name", ["sft", "reward"])
def test_offline_methods_are_planned(make_offline, medium, name):
    def forecast(limit):
        rows = [{"prompt": "a" * 400, "completion": "b" * 99, "chosen": "b" * 99, "rejected": "c"}]
        sections = {"data": {"train": rows * 16, "held_out": 0}, "memory": {"limit": limit}}
        return planned(make_offline(name, model={"name": "medium"}, **sections)).forecast

    roomy, tight = forecast("80GiB"), forecast("6GiB")
    assert set(roomy.phases) == {"loading", "update", "saving"}
    assert tight.fits and tight.peak_bytes <= 6 * GIB < roomy.peak_bytes
