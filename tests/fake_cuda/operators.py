"""The operators that CUDA has and a CPU lacks, or runs in another way."""

import torch
import torch.nn.functional as F

aten = torch.ops.aten

shapes_offered_to_cudnn = set()  # a real device would build a plan for each

_registered = torch.library.Library("aten", "IMPL")


def install():
    _registered.impl("mm.dtype", _into_fp32(torch.mm), "CUDA")
    _registered.impl("bmm.dtype", _into_fp32(torch.bmm), "CUDA")
    _registered.impl("histc", _histc, "CUDA")
    _registered.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
    F.embedding = _with_dense_gradients(F.embedding)


def _into_fp32(product):
    def multiply(left, right, out_dtype):
        assert left.dtype == right.dtype and left.is_cuda and right.is_cuda
        return product(left.float(), right.float())

    return multiply


def _histc(values, bins=100, min=0, max=0):
    """CUDA also counts integers, which mixtures of experts rely on."""
    floats = values.float()
    return aten.histc.out(floats, bins, min, max, out=floats.new_empty(bins)).to(values.dtype)


def _attention(
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
):
    if torch.backends.cuda.cudnn_sdp_enabled():
        shapes_offered_to_cudnn.add((query.shape, key.shape))
    mask = attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    may_fuse = torch.backends.cuda.flash_sdp_enabled() and query.shape[-1] == value.shape[-1]
    if not may_fuse or (mask is not None and mask.requires_grad):
        return aten._scaled_dot_product_attention_math(
            query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    inputs = (part if part.stride(-1) == 1 else part.contiguous() for part in (query, key, value))
    return aten._scaled_dot_product_flash_attention_for_cpu(
        *inputs, 0.0, is_causal, attn_mask=mask, scale=scale
    )[0]


def _with_dense_gradients(embedding):
    """The device has no sparse tensors, and `sparse` is the fifth option."""

    def look_up(ids, weight, *options, **named):
        return embedding(ids, weight, *(options[:4] if weight.is_cuda else options), **named)

    return look_up
