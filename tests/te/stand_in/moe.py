"""The fused router, and the Triton kernels that sort tokens by expert.

What a forward kernel keeps for the backward one is opaque to TE's Python, so here it is simply the logits.
"""

import torch


def _scores(logits, score_function):
    return logits.softmax(-1) if score_function == "softmax" else logits.sigmoid()


def _top(scores, count):
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(count).indices, True)


def _probs(logits, routes, pre_softmax, factor, score_function):
    if score_function == "softmax" and not pre_softmax:
        return logits.masked_fill(~routes, -torch.inf).softmax(-1) * (factor or 1)
    probs = _scores(logits, score_function) * routes
    if score_function != "softmax":
        probs = torch.where(routes.sum(-1, keepdim=True) > 1, probs / (probs.sum(-1, keepdim=True) + 1e-20), probs)
    return probs * (factor or 1)


def _gradient(function, logits, grad):
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        return torch.autograd.grad(function(logits), logits, grad.float())[0]


def topk_fwd(logits, topk, pre_softmax, groups, group_topk, factor, score_function, bias, map_format, indices):
    assert indices is None
    wide = logits.float()
    ranks = wide if score_function == "softmax" and not pre_softmax else _scores(wide, score_function)
    if bias is not None:
        ranks = ranks + bias
    if group_topk:
        by_group = ranks.unflatten(-1, (groups, -1))
        is_chosen = _top(by_group.topk(topk // group_topk).values.sum(-1), group_topk)
        ranks = by_group.masked_fill(~is_chosen.unsqueeze(-1), -torch.inf).flatten(-2)
    routes = _top(ranks, topk)
    return _probs(wide, routes, pre_softmax, factor, score_function).to(logits.dtype), routes, wide.clone()


def topk_bwd(routes, logits, grad_probs, grad_logits, topk, pre_softmax, factor, score_function, *unused):
    grad_logits.copy_(_gradient(lambda x: _probs(x, routes, pre_softmax, factor, score_function), logits, grad_probs))


def _shares(logits, score_function):
    scores = _scores(logits, score_function)
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def aux_scores_fwd(logits, topk, score_function, routing_map_format):
    shares = _shares(logits.float(), score_function)
    return shares, _top(shares, topk), logits.float().clone()


def aux_scores_bwd(intermediate_output, grad_scores, grad_logits, topk, score_function):
    grad_logits.copy_(_gradient(lambda x: _shares(x, score_function), intermediate_output, grad_scores))


def aux_loss_fwd(probs, tokens_per_expert, total_num_tokens, num_experts, num_rows, num_cols, topk, coeff):
    constant = torch.ones(()) * num_experts * coeff / (topk * total_num_tokens**2)
    return (probs.sum(0) * tokens_per_expert).sum() * constant, constant


def aux_loss_bwd(Const_buf, tokens_per_expert, num_rows, num_cols, grad_aux_loss):
    return (Const_buf * grad_aux_loss * tokens_per_expert).expand(num_rows, num_cols).contiguous()


def make_row_id_map(routes, tokens, experts):
    """[tokens, experts]: the row that a token has among those sorted by expert, or -1."""
    rows = routes.T.flatten().cumsum(0).view(experts, tokens).T - 1
    return torch.where(routes.bool(), rows, -1).contiguous()


def _sorted(by_route, row_ids, count):
    """From [tokens, experts, ...] to [count, ...]. A further row takes what is not routed."""
    result = by_route.new_zeros(count + 1, *by_route.shape[2:])
    result[row_ids] = by_route
    return result[:count].clone()


def _by_route(rows, row_ids):
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[row_ids]


def permute_with_mask_map(x, row_ids, probs, scale, pad_offsets, tokens, experts, count, width, scale_width):
    """In a backward pass TE derives `experts` from the width of its own kernel's map, which ours lacks."""
    assert scale is None and pad_offsets is None
    rows = _sorted(x.unsqueeze(1).expand(-1, row_ids.size(1), -1), row_ids, count)
    return rows, None, None if probs is None else _sorted(probs, row_ids, count)


def unpermute_with_mask_map(rows, row_ids, merging_probs, sorted_probs, pad_offsets, tokens, experts, width):
    assert merging_probs is None and pad_offsets is None
    merged = _by_route(rows.float(), row_ids).sum(1).to(rows.dtype)
    return merged, None if sorted_probs is None else _by_route(sorted_probs, row_ids)


def make_chunk_sort_map(sizes, order, tokens, chunks):
    chunk_of_row = torch.arange(chunks).repeat_interleave(sizes.long(), output_size=tokens)
    return order.argsort()[chunk_of_row].argsort(stable=True).argsort()


def sort_chunks_by_map(rows, targets, probs, tokens, width, is_forward):
    sources = targets.argsort() if is_forward else targets
    return rows[sources], None if probs is None else probs[sources]


KERNELS = {
    "fused_topk_with_score_function_fwd": topk_fwd,
    "fused_topk_with_score_function_bwd": topk_bwd,
    "fused_score_for_moe_aux_loss_fwd": aux_scores_fwd,
    "fused_score_for_moe_aux_loss_bwd": aux_scores_bwd,
    "fused_moe_aux_loss_fwd": aux_loss_fwd,
    "fused_moe_aux_loss_fwd_graph_safe": aux_loss_fwd,
    "fused_moe_aux_loss_bwd": aux_loss_bwd,
}
TRITON = {
    "make_row_id_map": make_row_id_map,
    "permute_with_mask_map": permute_with_mask_map,
    "unpermute_with_mask_map": unpermute_with_mask_map,
    "make_chunk_sort_map": make_chunk_sort_map,
    "sort_chunks_by_map": sort_chunks_by_map,
}
