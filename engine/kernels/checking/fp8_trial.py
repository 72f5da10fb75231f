"""The trial of the Triton casts to FP8. It allows the format's own rounding, so its limit is the usual one."""

from functools import partial

import torch
import torch.nn.functional as F

from pretrain_engine.kernels.checking import formulas
from pretrain_engine.kernels.checking.comparing import Sizes, largest
from pretrain_engine.kernels.fp8_casts import GRADIENTS, VALUES, Cast, NormInputs, cast_norm, cast_result

_TOKENS = 80  # the second row of tiles is partial, and not in the sample


def triton_casts(sizes: Sizes, has_swiglu: bool, is_layer_norm: bool) -> float:
    x, both, incoming = sizes.random((_TOKENS, sizes.hidden), (_TOKENS, 2 * sizes.ffn), (_TOKENS, sizes.ffn))
    gaps = [_of_norm(sizes, x, is_layer_norm)]
    for is_sampled, rise in ((False, 1), (True, 1), (True, 512)):  # the last overflows the sample's scale
        cast = partial(cast_result, both_ways=True, is_sampled=is_sampled)
        x[-1] *= rise
        gaps += [beyond_rounding(cast("plain", [x], dtype), x.float()) for dtype in (VALUES, GRADIENTS)]
        if has_swiglu:
            both[-1, sizes.ffn :] *= rise
            result, gradient = swiglu_and_gradient(both, incoming)
            gaps.append(beyond_rounding(cast("swiglu", [both], VALUES), result))
            gaps.append(beyond_rounding(cast("swiglu gradient", [both, incoming], GRADIENTS), gradient))
    return largest(gaps)


def _of_norm(sizes: Sizes, x: torch.Tensor, has_bias: bool) -> float:
    gain, bias = sizes.random((sizes.hidden,), (sizes.hidden,))
    exact = formulas.zero_centered_norm(x.float(), gain.float(), bias.float() if has_bias else None)
    inputs = NormInputs(x, gain, 1.0, bias if has_bias else None, 1e-5)
    return beyond_rounding(cast_norm(inputs, exact, both_ways=True), exact)


@torch.enable_grad()
def swiglu_and_gradient(both: torch.Tensor, incoming: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    leaf = both.detach().float().requires_grad_()
    result = formulas.swiglu(leaf)
    return result.detach(), torch.autograd.grad(result, leaf, incoming.float())[0]


def beyond_rounding(cast: Cast, exact: torch.Tensor) -> float:
    """The largest error in either layout that rounding does not explain, as a share of its row's largest number."""
    exact = F.pad(exact, (0, cast.plain.size(1) - exact.size(1), 0, len(cast.plain) - len(exact)))
    kind = torch.finfo(cast.plain.dtype)
    # No scale may be so large that the largest number loses its precision.
    spacing = torch.minimum(kind.smallest_normal * cast.scale, exact.abs().max() / 2**8)
    rounding = kind.eps / 2 * torch.maximum(exact.abs(), spacing)
    sizes = exact.abs().amax(1, keepdim=True).clamp(min=1e-30)
    errors = [(numbers.float() * cast.scale - exact).abs() for numbers in (cast.plain, cast.transposed.T)]
    return largest(float(((error - rounding) / sizes).clamp(min=0).max()) for error in errors)
