"""A model's precision and quantisation, and the rounding tolerance that goes with them."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Quantization = Literal["nf4", "int8"]

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TOLERANCES = {"fp32": 2e-4, "tf32": 2e-2, "fp16": 2e-2, "bf16": 6e-2, "int8": 1e-1}


def has_native_bf16(device: torch.device) -> bool:
    """Return whether the device has bf16. A GPU that is only planned for counts as recent."""
    if device.type != "cuda":
        return False
    return (device.index or 0) >= torch.cuda.device_count() or torch.cuda.get_device_capability(
        device
    ) >= (8, 0)


def multiplies_into_fp32(device: torch.device, low: torch.dtype | None) -> bool:
    """Return whether a 16-bit matmul can give an fp32 result, which only CUDA can."""
    if device.type != "cuda":
        return False
    return low == torch.float16 or (low == torch.bfloat16 and has_native_bf16(device))


@dataclass(frozen=True)
class Numerics:
    device: torch.device
    precision: str = "fp32"  # of matrix products, and of frozen weights unless they are quantised
    quantization: Quantization | None = None
    destination: torch.device | None = None  # of a model that is prepared on the host

    @classmethod
    def of(
        cls, device: torch.device, precision: Precision, quantization: Quantization | None
    ) -> Self:
        if precision == "auto":
            precision = "bf16" if has_native_bf16(device) else "fp32"
        return cls(device, precision, quantization)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def final_device(self) -> torch.device:
        return self.destination or self.device

    @property
    def is_mixed(self) -> bool:
        return self.precision != "fp32"

    @property
    def tolerance(self) -> float:
        """The rounding error to allow, relative to the largest value. It allows for TF32."""
        if self.quantization == "int8":  # it rounds activations too
            return _TOLERANCES["int8"]
        backend = torch.backends.cuda if self.final_device.type == "cuda" else torch.backends.mkldnn
        is_reduced = backend.matmul.fp32_precision in ("tf32", "bf16")
        return max(_TOLERANCES[self.precision], _TOLERANCES["tf32"] * is_reduced)

    def for_loading(self, trains_all: bool) -> Self:
        """Return the numerics to load in: fp32 if every weight trains, so none is rounded."""
        return replace(self, precision="fp32") if trains_all else self

    def on_host(self) -> Self:
        return replace(self, device=torch.device("cpu"), destination=self.device)

    def __str__(self) -> str:
        return f"{self.precision} on {self.quantization}" if self.quantization else self.precision
