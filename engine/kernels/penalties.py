"""Further losses that keep the logits small. Like a MoE's, they are in the gradients and not in `loss`."""

import torch
import torch.distributed as dist


class LogitPenalties:
    """Holds their weights, and their sums over a step's tokens for the log."""

    def __init__(self, device: torch.device | str, *, max_z: float = 0.0, z: float = 0.0) -> None:
        self.max_z = max_z  # of each token's squared largest logit
        self.z = z  # of its squared log-sum-exp
        self._sums = torch.zeros(3, device=device)  # of those two, and of the tokens

    @property
    def keywords(self) -> list[str]:
        weights = {"max_z_loss_coeff": self.max_z, "z_loss_coeff": self.z}
        return [name for name, weight in weights.items() if weight]

    def note(self, tops: torch.Tensor, log_sums: torch.Tensor, mask: torch.Tensor | None) -> None:
        by_token = torch.stack([tops.square(), log_sums.square(), torch.ones_like(tops)])
        if mask is not None:
            by_token *= mask
        self._sums += by_token.sum(1)

    def take(self) -> dict[str, torch.Tensor]:
        """Their weighted means since the last call. Every rank must call it."""
        dist.all_reduce(self._sums)  # each tp rank has counted the same tokens, which the mean cancels
        top_squares, log_sum_squares, tokens = self._sums.double()
        self._sums.zero_()
        tokens = torch.where(tokens == 0, 1, tokens)
        means = {}
        if self.max_z:
            means["max_z_loss"] = self.max_z * top_squares / tokens
        if self.z:
            means["output_z_loss"] = self.z * log_sum_squares / tokens
        return means
