"""Reading this process's place from the variables that its launcher has set."""

import os
import re
from dataclasses import dataclass

import psutil

from onetrunk.core.errors import UsageError

ALONE = "RANK=0 WORLD_SIZE=1"  # torchrun's variables overrule every other launcher's

# The rank, the count, the local rank and the local count.
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_PORTS = range(20_000, 29_000)  # below torchrun's default, and those that Linux hands out


@dataclass(frozen=True)
class Placement:
    launcher: str
    rank: int
    count: int
    local_rank: int
    local_count: int

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.count:
            raise UsageError(
                f"The variables of {self.launcher} say that this is process {self.rank} of "
                f"{self.count}, but ranks go from 0 to one less than the count. Correct them."
            )


def read_placement() -> Placement | None:
    """Finds the innermost launcher: srun may start mpirun's daemons, and either may start torchrun.

    One task of srun or mpirun counts as no launcher, so it can start processes of its own.
    """
    if {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        rank, count = _read_number("RANK"), _read_number("WORLD_SIZE")
        local_count = _read_number("LOCAL_WORLD_SIZE", _read_number("LOCAL_SIZE", count))
        return Placement("the launcher", rank, count, _read_number("LOCAL_RANK", rank), local_count)
    if set(_OPEN_MPI) <= os.environ.keys():
        placement = Placement("mpirun", *map(_read_number, _OPEN_MPI))
        return placement if placement.count > 1 else None
    if (count := count_srun_tasks()) == 1:
        return None
    rank, local_rank = _read_number("SLURM_PROCID"), _read_number("SLURM_LOCALID")
    return Placement("srun", rank, count, local_rank, _count_tasks_on_node())


def count_srun_tasks() -> int:
    """Counts the tasks of this job step. SLURM_NTASKS would not do, since a batch script has it."""
    return 1 if _is_in_srun_shell() else _read_number("SLURM_STEP_NUM_TASKS", 1)


def export_placement(placement: Placement) -> None:
    """Sets torchrun's variables under any launcher, since torch and DeepSpeed read only those."""
    values: dict[str, object] = {
        "RANK": placement.rank,
        "WORLD_SIZE": placement.count,
        "LOCAL_RANK": placement.local_rank,
        "LOCAL_WORLD_SIZE": placement.local_count,
    }
    if placement.launcher == "srun":
        values["MASTER_ADDR"] = os.environ.get("MASTER_ADDR") or _find_first_host(placement)
        values["MASTER_PORT"] = os.environ.get("MASTER_PORT") or _choose_port()
    elif not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        remedy = "Start it with torchrun, accelerate or deepspeed."
        if placement.launcher == "mpirun":
            remedy = (
                f"Name the first one's host, as in: mpirun -n {placement.count} env "
                "MASTER_ADDR=HOST MASTER_PORT=29500 onetrunk train job.yaml"
            )
        raise UsageError(
            f"This is process {placement.rank} of {placement.count}, but MASTER_ADDR and "
            f"MASTER_PORT do not say where the others are. {remedy}"
        )
    os.environ.update({name: str(value) for name, value in values.items()})
    _read_number("MASTER_PORT")  # torch's error would not name it


def require_one_process(command: str) -> None:
    """Refuses a command that every process would repeat, and write to the same files."""
    if (placement := read_placement()) is None or placement.count == 1:
        return
    start = "srun --nodes 1 --ntasks 1 " if placement.launcher == "srun" else ""
    raise UsageError(
        f"onetrunk {command} runs in one process, and {placement.launcher} has started "
        f"{placement.count}. Start it as: {start}onetrunk {command} ... If each process has work "
        f"of its own, set {ALONE}."
    )


def _is_in_srun_shell() -> bool:
    """Tells whether this was typed into the shell of `srun --pty` or salloc, and so is no task.

    The tasks of an srun that is typed there may inherit the variable, but have no terminal.
    """
    return (
        "SLURM_PTY_PORT" in os.environ
        and os.environ.get("SLURM_TASK_PID") != str(os.getpid())
        and psutil.Process().terminal() is not None
    )


def _count_tasks_on_node() -> int:
    """Reads this node's entry in a list such as `4(x2),3`."""
    name, counts = "SLURM_STEP_TASKS_PER_NODE", list[int]()
    for entry in os.environ.get(name, "").split(","):
        if not (match := re.fullmatch(r"([0-9]+)(?:\(x([0-9]+)\))?", entry)):
            raise _unreadable(name, "a list such as 4(x2),3")
        counts += [int(match[1])] * int(match[2] or 1)
    if (node := _read_number("SLURM_NODEID")) >= len(counts):
        raise _unreadable(name, f"a list with an entry for node {node}")
    return counts[node]


def _find_first_host(placement: Placement) -> str:
    """Takes the first name from a list such as `rack[1-2]-gpu[07,09-12],big3`."""
    if placement.local_count == placement.count:
        return "127.0.0.1"
    if placement.rank == 0 and _read_number("SLURM_NODEID") != 0:
        raise UsageError(
            "srun has not put task 0 on the first node, where the others look for it. Leave out "
            "--distribution, or set MASTER_ADDR to the host of task 0."
        )
    name = "SLURM_STEP_NODELIST"
    host = re.sub(r"\[([0-9]+)[0-9,-]*\]", r"\1", os.environ.get(name, "")).partition(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise _unreadable(name, "a list such as gpu[01-04]")
    return host


def _choose_port() -> int:
    """Derives a port that differs between nearby jobs and steps, which may share a node."""
    job, step = _read_number("SLURM_JOB_ID"), _read_number("SLURM_STEP_ID")
    return _PORTS[(101 * job + step) % len(_PORTS)]


def _read_number(name: str, default: int | None = None) -> int:
    if not (text := os.environ.get(name, "").strip()) and default is not None:
        return default
    if not text.isdecimal():
        raise _unreadable(name, "a whole number")
    return int(text)


def _unreadable(name: str, expected: str) -> UsageError:
    found = repr(os.environ[name]) if name in os.environ else "not set"
    return UsageError(
        f"{name} should be {expected}, but is {found}. Correct it, or start the run with "
        f"torchrun. For a process that runs alone, set {ALONE}."
    )
