"""torchrun, accelerate and deepspeed, and what their files ask for."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import jobs
import warm_python
from onetrunk import UsageError
from onetrunk.config.importers.launchers.reconcile import reconcile_launcher
from onetrunk.config.load import load_config
from onetrunk.engine.backends.zero_settings import zero_settings
from onetrunk.training.setup import plan_training
from together import assert_same_run, job, train_each

BIN = Path(sys.executable).parent
TRAIN = ["onetrunk", "train", "../job.yaml"]
ALL_AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    "zero_optimization": {
        "stage": "auto",
        "offload_optimizer": {"device": "auto", "pin_memory": False},
        "offload_param": {"device": "auto"},
        "reduce_bucket_size": "auto",
        "allgather_bucket_size": 2e8,
    },
}


@pytest.fixture
def config(saved_model, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))  # for together.py's imports
    rewards = [{"function": f"{Path(__file__).with_name('together.py')}:recorded_vowels"}]
    config = job("ppo", saved_model("gpt2"), rewards=rewards)
    Path("job.yaml").write_text(yaml.dump(config))
    Path("many").mkdir()
    return config


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def start(program, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with warm_python.as_executable():
        return subprocess.Popen([sys.executable, BIN / program, *arguments], cwd="many", **pipes)


def output_of(process, fails=False):
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.terminate()
    assert bool(process.returncode) == fails, output
    return output


def assert_trained(config, output, engine):
    assert output.count(f"on 2 cpu processes with {engine}, in fp32") == 1
    assert output.count("step 3/3") == 1
    train_each({"one": config})
    assert_same_run("many", "one")


def nodes(*arguments):
    place = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [start("torchrun", *place, f"--node-rank={node}", *arguments) for node in (0, 1)]


@pytest.mark.full
def test_two_torchrun_nodes_train_together(config):
    first, second = map(output_of, nodes("-m", *TRAIN))
    assert "step" not in second
    assert_trained(config, first, "DDP")


@pytest.mark.full
def test_a_node_names_the_one_that_it_lost(config):
    Path("many/script.py").write_text(
        "import os, onetrunk\n"
        "trainer = onetrunk.Trainer('../job.yaml')\n"
        "trainer.update()\n"
        "if trainer.rank == 1: os.kill(os.getpid(), 9)\n"
        "trainer.update()\n"
    )
    first, _ = (output_of(node, fails=True) for node in nodes("script.py"))
    assert "Process 1 ended without a message" in first


@pytest.mark.full
def test_a_mistake_under_torchrun_is_printed_once(config):
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    process = start("torchrun", *place, "-m", *TRAIN, "--model.top_layers=9")
    assert output_of(process, fails=True).count("9 is more than the model's 3 blocks") == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "engine"),
    [
        (
            {
                "distributed_type": "DEEPSPEED",
                "deepspeed_config": {"deepspeed_config_file": "zero.json"},
            },
            "DeepSpeed ZeRO-1",
        ),
        pytest.param(
            {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2}},
            "FSDP2",
            marks=pytest.mark.full,
        ),
    ],
)
def test_accelerate_launches_with_its_file(config, settings, engine):
    Path("many/zero.json").write_text(json.dumps(ALL_AUTO))
    common = {"compute_environment": "LOCAL_MACHINE", "num_processes": 2, "num_machines": 1}
    Path("launch.yaml").write_text(yaml.dump(common | settings))
    flags = ["--config_file", "../launch.yaml", "--main_process_port", free_port()]
    assert_trained(config, output_of(start("accelerate", "launch", *flags, "-m", *TRAIN)), engine)


@pytest.mark.full
@pytest.mark.parametrize("program", ["module", pytest.param("script", marks=pytest.mark.full)])
def test_deepspeed_launches_the_command_or_a_script(config, program):
    Path("many/script.py").write_text("import onetrunk\nonetrunk.train('../job.yaml')\n")
    flags = ["--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    what = (
        ["--module", *TRAIN, "--distributed.zero_stage=3"] if program == "module" else ["script.py"]
    )
    output = output_of(start("deepspeed", *flags, *what))
    assert_trained(config, output, "DeepSpeed ZeRO-3" if program == "module" else "DDP")


def with_file(config, settings, **changes):
    Path("zero.json").write_text(settings if isinstance(settings, str) else json.dumps(settings))
    return load_config(
        jobs.changed(config, distributed={"deepspeed_config": "zero.json"}, **changes)
    )


def test_every_auto_is_resolved_and_the_rest_is_handed_on(config):
    forecast = plan_training(with_file(config, ALL_AUTO), "cpu", 2).forecast
    settings = zero_settings(forecast)
    zero = settings["zero_optimization"]
    assert "auto" not in json.dumps(settings)
    assert (settings["train_batch_size"], settings["train_micro_batch_size_per_gpu"]) == (6, 3)
    assert (zero["stage"], zero["allgather_bucket_size"]) == (1, 2e8)
    assert "offload_optimizer" not in zero


def test_only_accelerates_own_variables_are_read(config, monkeypatch):
    monkeypatch.setenv("USE_DEEPSPEED", "true")
    assert reconcile_launcher(load_config(config), 1)[1].engines == ("none",)


def test_a_file_decides_what_the_config_leaves_open(config, caplog):
    settings = {
        "fp16": {"enabled": True, "opt_level": "O2"},
        "optimizer": {"type": "Adam", "params": {"lr": 0.5, "betas": [0.9, 0.95]}},
        "gradient_accumulation_steps": 4,
        "tensorboard": {"enabled": True},
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu"},
            "offload_param": {"device": "cpu"},
        },
    }
    merged, setup = reconcile_launcher(with_file(config, settings, optimizer={"lr": None}), 2)
    assert (merged.model.precision, merged.optimizer.lr) == ("fp16", 0.5)
    assert (setup.engines, setup.offloads) == (("zero2",), {"optimizer": True})
    for key in ("fp16.opt_level", "accumulation_steps", "tensorboard", "offload_param.device"):
        assert f"{key} in zero.json, since" in caplog.text


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"fp16": {"enabled": True}}, {"model": {"precision": "bf16"}}, "fp16.enabled.*says bf16"),
        ({"bf16": {"enabled": False}}, {"model": {"precision": "bf16"}}, "bf16.enabled.*false"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, {}, "bf16.enabled.*fp16.enabled"),
        ({"train_batch_size": 8}, {}, "says 8, but method.batch_size says 5"),
        ({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}, {}, "says 12"),
        ({"gradient_clipping": 1.0}, {}, "optimizer.max_grad_norm says 0.3"),
        ({"optimizer": {"type": "Lamb"}}, {}, "lamb, but optimizer.name"),
        ({"scheduler": {"type": "WarmupLR"}}, {}, "optimizer.schedule says cosine"),
        ({"zero_optimization": {"stage": 4}}, {}, "sets distributed.zero_stage to 4"),
        ({"zero_optimization": {"overlap_com": True}}, {}, "zero_optimization.overlap_com"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, {}, "cannot train with"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, {}, "cpu or none"),
        ({"zero_optimization": {}}, {"memory": {"offload": ["optimizer"]}}, "memory.offload says"),
        ({"zero_optimization": {"offload_optimizer": {"ratio": 0.5}}}, {}, "all or nothing"),
        ({"zero_optimization": []}, {}, "should be a section"),
        ("{'stage': 2}", {}, "is not JSON"),
        ("[]", {}, "one JSON object"),
    ],
)
def test_a_conflict_or_a_fault_in_the_file_is_named(config, settings, changes, message):
    with pytest.raises(UsageError, match=message):
        reconcile_launcher(with_file(config, settings, **changes), 2)


@pytest.mark.parametrize(
    ("variables", "changes", "message"),
    [
        (
            {"MIXED_PRECISION": "fp16"},
            {"model": {"precision": "bf16"}},
            "mixed_precision says fp16",
        ),
        ({"MIXED_PRECISION": "fp8"}, {}, "sets model.precision to 'fp8'"),
        ({"USE_FSDP": "true"}, {"distributed": {"engine": "ddp"}}, "distributed_type says fsdp"),
        ({"USE_FSDP": "true"}, {"distributed": {"zero_stage": 2}}, "not for fsdp"),
        ({"USE_DEEPSPEED": "true", "GRADIENT_CLIPPING": "1.0"}, {}, "gradient_clipping says 1.0"),
        ({"DEEPSPEED_CONFIG_FILE": "absent.json"}, {}, "Cannot read.*absent.json"),
    ],
)
def test_a_conflict_with_accelerate_is_named(config, monkeypatch, variables, changes, message):
    for name, value in variables.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    with pytest.raises(UsageError, match=message):
        reconcile_launcher(load_config(jobs.changed(config, **changes)), 2)


@pytest.mark.parametrize(
    ("distributed", "changes", "message"),
    [
        ({"engine": "fsdp"}, {"model": {"lora": {}, "quantization": "nf4"}}, "cannot be sharded"),
        ({"engine": "fsdp"}, {"model": {"load_kwargs": {"attn_implementation": "x"}}}, "Use sdpa"),
        ({"engine": "deepspeed"}, {"optimizer": {"name": "adamw_8bit"}}, "Use adamw, or ddp"),
        ({"engine": "ddp"}, {"memory": {"keep_gathered": True}}, "only FSDP and ZeRO-3 gather"),
        ({"zero_stage": 2}, {"memory": {"offload": ["weights"]}}, "only FSDP and ZeRO-3 can"),
        ({"engine": "fsdp"}, {"memory": {"offload": ["optimizer"]}}, "together with the weights"),
        ({"zero_stage": 3}, {"memory": {"offload": ["reference"]}}, "reference is sharded"),
    ],
)
def test_what_an_engine_cannot_do_is_refused(config, distributed, changes, message):
    with pytest.raises(UsageError, match=message):
        reconcile_launcher(load_config(jobs.changed(config, distributed=distributed, **changes)), 2)
