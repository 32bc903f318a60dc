"""How far two routes to the same numbers may differ through rounding alone."""

import torch

_FP32, _REDUCED = 2e-4, 2e-2


def relative_tolerance(device: torch.device) -> float:
    """A share of the largest value. It allows for TF32 where the user has switched that on."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return _REDUCED if backend.matmul.fp32_precision in ("tf32", "bf16") else _FP32
