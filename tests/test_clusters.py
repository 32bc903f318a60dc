"""srun, mpirun and several nodes. A node here is a folder, and its processes meet on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import yaml
from torch.distributed import HashStore

import jobs
import onetrunk
import tiny
import warm_python
from onetrunk import UsageError, cli
from onetrunk.cli.doctor import children
from onetrunk.engine import ranks
from onetrunk.engine.config import DistributedConfig
from onetrunk.engine.memory.hardware import Hardware
from onetrunk.engine.ranks.environment import Placement, export_placement, read_placement
from onetrunk.engine.ranks.join import check_claims, post_claim, require_group, select_device
from onetrunk.training.setup import join_run
from together import ENGINES, assert_same_run, job, train_each

TESTS = Path(__file__).parent
TRAIN = ["-m", "onetrunk", "train", "../job.yaml"]
BATCH_SCRIPT = {
    "SLURM_JOB_ID": 4711,
    "SLURM_NTASKS": 8,
    "SLURM_TASKS_PER_NODE": "4(x2)",
    "SLURM_JOB_NODELIST": "other[1-2]",
    "SLURM_PROCID": 0,
    "SLURM_LOCALID": 0,
    "SLURM_NODEID": 0,
}
TORCHRUN = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}
TRAIN_AND_RESUME = (
    "import onetrunk\n"
    "from onetrunk.cli import main\n"
    "main(['train', '../job.yaml', '--run.steps=2'])\n"
    "print('lines:', len(onetrunk.train('../job.yaml', resume=True).metrics))\n"
)


def srun(rank=0, count=2, local_rank=0, node=0, tasks="1(x2)", nodes="127.0.0.[1-2]"):
    """The variables of one task."""
    return BATCH_SCRIPT | {
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": count,
        "SLURM_STEP_TASKS_PER_NODE": tasks,
        "SLURM_STEP_NODELIST": nodes,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": local_rank,
        "SLURM_NODEID": node,
    }


def open_mpi(rank, count, local_rank, local_count):
    values = {"RANK": rank, "SIZE": count, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_count}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()}


def as_text(variables):
    return {name: str(value) for name, value in variables.items()}


def under(variables):
    return patch.dict(os.environ, as_text(variables))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (BATCH_SCRIPT, None),
        (srun(count=1, tasks="1"), None),
        (srun(5, 11, 1, 1, "4(x2),3"), ("srun", 5, 11, 1, 4)),
        (srun(10, 11, 2, 2, "4(x2),3"), ("srun", 10, 11, 2, 3)),
        (srun() | {"WORLD_SIZE": 2}, ("srun", 0, 2, 0, 1)),
        (srun() | TORCHRUN, ("the launcher", 5, 8, 1, 4)),
        (srun(1, node=1) | {"RANK": 0, "WORLD_SIZE": 1}, ("the launcher", 0, 1, 0, 1)),
        (srun() | open_mpi(3, 4, 1, 2), ("mpirun", 3, 4, 1, 2)),
        (srun() | open_mpi(0, 1, 0, 1), None),
        (open_mpi(1, 2, 0, 1) | TORCHRUN, ("the launcher", 5, 8, 1, 4)),
    ],
)
def test_the_innermost_launcher_places_a_process(variables, expected):
    with under(variables):
        assert read_placement() == (expected and Placement(*expected))


@pytest.mark.parametrize(
    ("terminal", "task", "is_alone"),
    [("/dev/pts/0", 1, True), (None, 1, False), ("/dev/pts/0", os.getpid(), False)],
    ids=["typed into the shell", "srun typed into the shell", "srun --pty onetrunk"],
)
def test_a_command_in_an_srun_shell_does_not_wait_for_other_tasks(terminal, task, is_alone):
    variables = srun() | {"SLURM_PTY_PORT": 1, "SLURM_TASK_PID": task}
    with under(variables), patch("psutil.Process.terminal", return_value=terminal):
        assert (read_placement() is None) == is_alone


def address_under(variables):
    with under(variables):
        export_placement(read_placement())
        return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a,b", "a"),
        ("gpu[007-008]", "gpu007"),
        ("gpu[10,20]", "gpu10"),
        ("big-3.site,gpu[1]", "big-3.site"),
        ("rack[1-2]-gpu[07,09-12]-ib,big3", "rack1-gpu07-ib"),
    ],
)
def test_tasks_meet_on_the_first_node_of_their_step(nodes, first):
    addresses = {address_under(srun(rank, node=rank, nodes=nodes)) for rank in (0, 1)}
    assert [host for host, _ in addresses] == [first]


def test_each_step_has_its_own_port_unless_an_address_is_given():
    steps = [{"SLURM_JOB_ID": job, "SLURM_STEP_ID": step} for job in range(9) for step in range(9)]
    assert len({address_under(srun() | step) for step in steps}) == len(steps)
    assert address_under(srun() | {"MASTER_ADDR": "mine", "MASTER_PORT": 7}) == ("mine", 7)
    assert address_under(srun(tasks="2", nodes="gpu1"))[0] == "127.0.0.1"


@pytest.mark.parametrize(
    ("variables", "processes", "message"),
    [
        (srun(), 8, "srun has started 2. Set --distributed.processes 2, or .* srun --ntasks 8"),
        (srun(node=1), 1, "not put task 0 on the first node"),
        (srun(nodes="gpu[1-"), 1, "SLURM_STEP_NODELIST should be a list"),
        (srun(tasks="two"), 1, "SLURM_STEP_TASKS_PER_NODE should be .* but is 'two'"),
        (srun(node=2), 1, "an entry for node 2"),
        (srun() | {"MASTER_PORT": "http"}, 1, "MASTER_PORT should be a whole number"),
        (srun(rank=2), 1, "process 2 of 2"),
        (open_mpi(1, 4, 1, 4), 1, "mpirun -n 4 env MASTER_ADDR=HOST MASTER_PORT=29500 onetrunk"),
        (TORCHRUN, 1, "Start it with torchrun"),
    ],
)
def test_what_cannot_be_one_run_is_refused_at_once(make_config, variables, processes, message):
    with under(variables), pytest.raises(UsageError, match=message):
        onetrunk.train(make_config(distributed={"processes": processes}))
    assert not Path("runs").exists()


def test_a_port_that_is_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with under(srun() | {"MASTER_PORT": port}), pytest.raises(UsageError, match=f":{port}, "):
            join_run(DistributedConfig())


@pytest.mark.parametrize("variables", [BATCH_SCRIPT, srun(count=1, tasks="1")])
def test_a_batch_script_or_one_task_starts_processes_of_its_own(make_config, variables):
    with under(variables), patch("onetrunk.training.loop.launch") as launch:
        onetrunk.train(make_config(distributed={"processes": 4}))
    assert launch.call_args.args[0] == 4


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        (srun(), "For all, use srun --ntasks-per-node 4."),
        (srun() | TORCHRUN | {"RANK": 0, "GROUP_WORLD_SIZE": 1}, "trains without the others"),
    ],
)
def test_idle_gpus_and_separate_torchruns_are_pointed_out(caplog, variables, warning):
    with under(variables), seeing("abcd"), patch("onetrunk.training.setup.join"):
        join_run(DistributedConfig())
    assert warning in caplog.text


@pytest.mark.parametrize("command", ["eval run --data x", "generate run hi", "export run out"])
def test_commands_for_one_process_refuse_several(capsys, command):
    with under(srun()), pytest.raises(SystemExit, match="2"):
        cli.main(command.split())
    assert f"srun --nodes 1 --ntasks 1 onetrunk {command.split()[0]}" in capsys.readouterr().err


def test_the_doctors_checks_are_no_tasks(tmp_path):
    with under(srun() | open_mpi(1, 2, 1, 2)):
        inherited = children._build_environment(tmp_path)
    with patch.dict(os.environ, inherited, clear=True):
        assert read_placement() is None


def seeing(gpus):
    """Each letter is a physical GPU."""
    return patch.multiple(
        torch.cuda,
        is_available=lambda: bool(gpus),
        device_count=lambda: len(gpus),
        set_device=lambda _: None,
        get_device_properties=lambda index: SimpleNamespace(uuid=gpus[index]),
    )


def claim_gpus(views):
    """Returns each process's device, and the future of its check."""
    store, devices = HashStore(), []
    for rank, gpus in enumerate(views):
        with seeing(gpus):
            devices.append(select_device(rank))
            post_claim(store, rank, devices[-1])
    with ThreadPoolExecutor(count := len(views)) as pool:
        return devices, [pool.submit(check_claims, store, rank, count) for rank in range(count)]


@pytest.mark.parametrize(
    ("views", "indices", "in_use"),
    [
        (["a", "b", "c"], [0, 0, 0], [0]),
        (["abc", "abc"], [0, 1], [0, 1]),
        (["ab", "cd", "ef"], [0, 1, 0], [0]),  # cuda:1 is free for a reward model
    ],
)
def test_each_process_takes_a_gpu_of_those_that_it_sees(views, indices, in_use):
    devices, checks = claim_gpus(views)
    assert devices == [torch.device("cuda", index) for index in indices]
    count, (found,) = len(views), {check.result() for check in checks}
    with patch.multiple(ranks.world, count=count, on_this_machine=count, gpus_in_use=found):
        hardware = Hardware(devices[0], 1, 0, processes=count)
        assert [index for index in range(3) if hardware.has(torch.device("cuda", index))] == in_use
        assert not hardware.has(torch.device("cpu"))


@pytest.mark.parametrize(
    ("views", "message"),
    [
        (["a", "a"], "Processes 0 and 1 would share one GPU"),
        (["ab", "ab", "ab"], "Processes 0 and 2 would share one GPU"),
        (["a", ""], "Process 1 sees no GPU"),
    ],
)
def test_every_process_refuses_a_shared_or_missing_gpu(views, message):
    for check in claim_gpus(views)[1]:
        with pytest.raises(UsageError, match=f"{message}.*--gpus-per-node"):
            check.result()


def test_deepspeed_is_told_the_index_of_the_gpu():
    with (
        under(open_mpi(3, 4, 3, 4) | {"LOCAL_RANK": 3}),
        patch("torch.distributed.is_initialized", return_value=True),
        patch.object(ranks.world, "device"),
    ):
        require_group(torch.device("cuda", 0))
        assert os.environ["LOCAL_RANK"] == os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] == "0"


@pytest.fixture
def config(saved_model):
    rows = Path("prompts.jsonl").absolute()
    rows.write_text("".join(f"{json.dumps({'prompt': text})}\n" for text in tiny.PROMPTS))
    config = job(
        "ppo",
        saved_model("gpt2"),
        data={"train": str(rows)},
        optimizer={"schedule": "constant"},
        rewards=[{"function": f"{TESTS / 'together.py'}:recorded_vowels"}],
        run={"steps": 4, "eval_every": 2},
    )
    Path("job.yaml").write_text(yaml.dump(config))
    Path("script.py").write_text(TRAIN_AND_RESUME)
    return config


@pytest.fixture
def start():
    """Starts Python on a node that has its own folder, token cache and temporary folder."""
    processes = []

    def start(node, variables, *arguments):
        (scratch := Path(f"scratch-{node}").absolute()).mkdir(exist_ok=True)
        Path(f"node-{node}").mkdir(exist_ok=True)
        paths = [str(TESTS.parent), str(Path(onetrunk.__file__).parents[1])]
        own = {"ONETRUNK_CACHE": scratch / "cache", "TMPDIR": scratch, "GLOO_SOCKET_IFNAME": "lo"}
        own |= {"OMP_NUM_THREADS": 1, "PYTHONPATH": os.pathsep.join(paths)}
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=f"node-{node}",
            env=os.environ | as_text(own | variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        processes.append(process)
        return process

    with warm_python.as_executable():
        yield start
    for process in processes:
        process.terminate()
        process.communicate()


def outputs_of(processes, status=0):
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def assert_one_run(config, outputs, count, engine):
    assert f"on {count} cpu processes with {engine}" in outputs[0]
    assert "".join(outputs).count("step 4/4") == 1
    train_each({"one": config})
    assert_same_run("node-0", "one")
    assert not list(Path("node-1").iterdir())
    assert list(Path("scratch-0/cache/tokens").iterdir())
    assert not Path("scratch-1/cache").exists()


@pytest.mark.full
def test_srun_trains_and_resumes_as_one_process_would(config, start):
    port = {"MASTER_PORT": free_port()}
    outputs = outputs_of([start(n, srun(n, node=n) | port, "../script.py") for n in (0, 1)])
    assert all("lines: 4" in output for output in outputs)
    assert_one_run(config, outputs, 2, "DDP")


@pytest.mark.full
@pytest.mark.parametrize(("engine", "name"), [("fsdp", "FSDP2"), ("ddp", "DDP")])
def test_torchrun_nodes_that_share_no_folder_train_and_resume(config, start, engine, name):
    Path("job.yaml").write_text(yaml.dump(config | {"distributed": ENGINES[engine]}))
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    # As under `srun torchrun`, with SLURM's order of the nodes the other way round.
    nodes = [
        start(n, srun(1 - n, node=1 - n), *torchrun, f"--node-rank={n}", "../script.py")
        for n in (0, 1)
    ]
    assert_one_run(config, outputs_of(nodes), 2, name)


@pytest.mark.full
def test_uneven_nodes_save_at_the_time_limit_and_resume_under_mpirun(config, start):
    config = jobs.changed(config, run={"save_every": 1})
    Path("job.yaml").write_text(yaml.dump(config | {"distributed": ENGINES["zero2"]}))
    port = {"MASTER_PORT": free_port()}
    tasks = [
        start(node, srun(rank, 3, local, node, "2,1") | port, *TRAIN, "--resume", "--run.steps=99")
        for rank, (node, local) in enumerate([(0, 0), (0, 1), (1, 0)])
    ]
    while not jobs.checkpoints("node-0/run") and all(task.poll() is None for task in tasks):
        time.sleep(0.02)
    for task in tasks:
        task.send_signal(signal.SIGTERM)
    first, *_ = outputs_of(tasks, 128 + signal.SIGTERM)
    assert "on 3 cpu processes with DeepSpeed ZeRO-2" in first
    assert "--resume goes on from step" in first
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    nodes = [start(n, open_mpi(n, 2, 0, 1) | address, *TRAIN, "--resume") for n in (0, 1)]
    assert_one_run(config, outputs_of(nodes), 2, "DeepSpeed ZeRO-2")


@pytest.mark.full
def test_every_task_hears_of_a_shared_gpu(config, start):
    Path("script.py").write_text(
        "from onetrunk import cli, train\n"
        "from types import SimpleNamespace\n"
        "import torch\n"
        "torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1\n"
        "torch.cuda.set_device = lambda _: None\n"
        "torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid='the only one')\n"
        "cli.main(['train', '../job.yaml'])\n"
    )
    port = {"MASTER_PORT": free_port()}
    tasks = [start(0, srun(rank, 2, rank, 0, "2") | port, "../script.py") for rank in (0, 1)]
    for output in outputs_of(tasks, 2):
        assert "error: Processes 0 and 1 would share one GPU" in output


@pytest.mark.full
def test_a_file_that_one_node_lacks_ends_every_task(config, start):
    Path("node-0").mkdir()
    Path("prompts.jsonl").rename("node-0/prompts.jsonl")
    port, rows = {"MASTER_PORT": free_port()}, "--data.train=prompts.jsonl"
    tasks = [start(node, srun(node, node=node) | port, *TRAIN, rows) for node in (0, 1)]
    for output in outputs_of(tasks, 2):
        assert "error: data.train" in output


@pytest.mark.full
def test_the_tasks_of_a_sweep_do_not_train_one_model(config, start):
    port = {"MASTER_PORT": free_port()}
    tasks = [start(n, srun(n, node=n) | port, *TRAIN, f"--run.seed={n}") for n in (0, 1)]
    for output in outputs_of(tasks, 2):
        assert "error: run.seed is 0 in process 0 and 1 in process 1" in output
