"""Findings on the libraries, the devices and the settings."""

import os
import platform
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onetrunk.cli.doctor.findings import Finding
from onetrunk.core import versions

_SHOWN = (
    *("HF_ENDPOINT", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "CUDA_VISIBLE_DEVICES"),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "OMP_NUM_THREADS", "DS_ACCELERATOR"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "RANK", "WORLD_SIZE", versions.WAIVER),
)
_ONLY_NAMED = ("HTTPS_PROXY", "https_proxy", "HF_TOKEN", "ONETRUNK_REWARD_TOKEN")


def check_system() -> Iterator[Finding]:
    yield Finding("onetrunk", versions.installed_version("onetrunk") or "not installed by pip")
    yield Finding("python", f"{platform.python_implementation()} {platform.python_version()}")
    yield Finding("platform", platform.platform())


def check_libraries() -> Iterator[Finding]:
    for library in versions.libraries():
        if library.is_supported:
            yield Finding(library.name, f"{library.installed} ({library.range})")
        else:
            remedy = f"Run: {versions.remedy([library])}"
            yield Finding(library.name, f"needs {library}", "failed", remedy)


def check_extra(name: str) -> Finding:
    needed = versions.libraries(name)
    if not (wrong := [library for library in needed if not library.is_supported]):
        return Finding(
            name, ", ".join(f"{one.name} {one.installed} ({one.range})" for one in needed)
        )
    if not all(library.installed for library in needed):
        return Finding(name, f"to use it, run: {versions.remedy(wrong)}", "absent")
    detail = f"needs {'; and '.join(map(str, wrong))}"
    return Finding(name, detail, "failed", f"Run: {versions.remedy(wrong)}")


def check_devices(seen: Mapping[str, Any]) -> Iterator[Finding]:
    """Turns what `devices.describe` has seen into findings."""
    build = f"CUDA or ROCm {seen['cuda']}" if seen["cuda"] else "CPUs only"
    yield Finding("torch", f"{seen['torch']}, built for {build}")
    memory = _format_free(seen["memory"])
    yield Finding("cpu", f"{seen['cores']} cores, {seen['instructions']}, {memory}")
    for index, gpu in enumerate(seen["gpus"]):
        detail = f"{gpu['name']}, capability {gpu['capability']}, {_format_free(gpu['memory'])}"
        yield Finding(f"cuda:{index}", detail)
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not seen["gpus"] and not is_hidden and shutil.which("nvidia-smi"):
        remedy = "Install a build of torch for the CUDA version that nvidia-smi shows, or an older."
        yield Finding("cuda", "nvidia-smi is installed, but torch finds no GPU", "warning", remedy)
    yield Finding("default", seen["default"])


def check_settings() -> Iterator[Finding]:
    """Lists the hub and cache settings of this process, since children get their own."""
    yield from _check_hub()
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onetrunk")
    yield _check_cache("token cache", os.environ.get("ONETRUNK_CACHE") or default, "ONETRUNK_CACHE")
    yield from (Finding(name, os.environ[name] or "empty") for name in _SHOWN if name in os.environ)
    yield from (Finding(name, "set") for name in _ONLY_NAMED if os.environ.get(name))


def _check_hub() -> Iterator[Finding]:
    try:
        from huggingface_hub import constants
    except Exception as error:  # a setting that it cannot parse raises ValueError
        remedy = "Check the HF_ variables, or run: pip install --force-reinstall huggingface-hub"
        yield Finding("hub", f"{type(error).__name__}: {error}", "failed", remedy)
        return
    yield Finding(
        "hub", "offline" if constants.HF_HUB_OFFLINE else f"{constants.ENDPOINT}, not tried"
    )
    yield Finding("hub login", "stored" if os.access(constants.HF_TOKEN_PATH, os.R_OK) else "none")
    yield _check_cache("hub cache", constants.HF_HUB_CACHE, "HF_HUB_CACHE")


def _check_cache(name: str, given: str | Path, variable: str) -> Finding:
    """Checks that a cache can be written to. A run can do without, so it only warns."""
    folder = Path(given).expanduser().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        remedy = f"Set {variable} to a folder of your own."
        return Finding(name, f"{folder} cannot be written to", "warning", remedy)
    usage = shutil.disk_usage(nearest)
    return Finding(name, f"{folder}, {_format_free((usage.free, usage.total))}")


def _format_free(sizes: Sequence[int]) -> str:
    free, total = (size / 2**30 for size in sizes)
    return f"{free:.1f} of {total:.1f} GiB free"
