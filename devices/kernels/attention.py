"""Attention from plain operators, a few queries at a time, so that its memory is linear in them."""

import math

import torch
from torch import Tensor

SCORES_AT_ONCE = 2**24
_HIDDEN = -1e30  # finite, so that a query that may see nothing gives no NaN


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
    """Takes what torch's does. The scores are fp32, because some models' overflow fp16."""
    if enable_gqa:
        copies = query.shape[-3] // key.shape[-3]
        key, value = (each.repeat_interleave(copies, -3) for each in (key, value))
    queries, keys = query.shape[-2], key.shape[-2]
    step = queries if whole else max(1, SCORES_AT_ONCE // (math.prod(query.shape[:-2]) * keys))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    key, value, outputs = key.float().mT, value.float(), []
    for start in range(0, queries, step):
        rows = slice(start, min(start + step, queries))
        scores, mask = (query[..., rows, :].float() * scale) @ key, attn_mask
        if is_causal:
            places = torch.arange(max(keys, queries), device=query.device)
            mask = places[:keys] <= places[rows, None]
        elif mask is not None and mask.shape[-2] > 1:
            mask = mask[..., rows, :]
        if mask is not None:
            scores = scores.where(mask, _HIDDEN) if mask.dtype == torch.bool else scores + mask
        outputs.append((scores.softmax(-1) @ value).to(query.dtype))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -2)
