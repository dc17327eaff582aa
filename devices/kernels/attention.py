"""Attention from plain operators, in chunks of queries, so that its memory stays bounded."""

import math

import torch
from torch import Tensor

SCORES_AT_ONCE = 2**24
_MASKED = -1e30  # finite, so that a query that may see nothing gives no NaN


def chunked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    whole: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention`, in one chunk if `whole` is set.

    The scores are fp32, because in some models they overflow fp16.
    """
    if enable_gqa:
        copies = query.shape[-3] // key.shape[-3]
        key = key.repeat_interleave(copies, -3)
        value = value.repeat_interleave(copies, -3)
    queries, keys = query.shape[-2], key.shape[-2]
    scores_per_query = math.prod(query.shape[:-2]) * keys
    step = queries if whole else max(1, SCORES_AT_ONCE // scores_per_query)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    key = key.float().mT
    value = value.float()
    outputs = []
    for start in range(0, queries, step):
        rows = slice(start, min(start + step, queries))
        scores = (query[..., rows, :].float() * scale) @ key
        mask = attn_mask
        if is_causal:
            positions = torch.arange(max(keys, queries), device=query.device)
            mask = positions[:keys] <= positions[rows, None]
        elif mask is not None and mask.shape[-2] > 1:
            mask = mask[..., rows, :]
        if mask is not None:
            scores = scores.where(mask, _MASKED) if mask.dtype == torch.bool else scores + mask
        outputs.append((scores.softmax(-1) @ value).to(query.dtype))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -2)
