"""Building and loading `device.cpp`."""

import ctypes
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("device.cpp")


@cache
def library():
    key = hashlib.sha256(_SOURCE.read_bytes() + torch.__file__.encode()).hexdigest()[:12]
    built = _SOURCE.parent / "__pycache__" / f"device-{torch.__version__}-{key}.so"
    if not built.exists():
        _build(built)
    loaded = ctypes.CDLL(str(built))
    loaded.count_operators.restype = loaded.count_waits.restype = ctypes.c_longlong
    return loaded


def _build(target):
    root = Path(torch.__file__).parent
    target.parent.mkdir(exist_ok=True)
    own = target.with_suffix(f".{os.getpid()}")  # several processes may build at once
    compiling = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{root}/include"]
    linking = [f"-L{root}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{root}/lib"]
    subprocess.run([*compiling, _SOURCE, "-o", own, *linking], check=True)
    own.replace(target)
