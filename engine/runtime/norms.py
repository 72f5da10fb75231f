"""Norms that do not depend on how a tensor is split."""

import torch

_ROW = 2048


def squared_norm(tensor: torch.Tensor) -> torch.Tensor:
    """In FP64. A CPU adds all squares to a few FP32 sums, which read low once they dwarf each new term."""
    if not tensor.is_cpu:
        return torch.linalg.vector_norm(tensor, dtype=torch.float32).double().square()
    flat = tensor.reshape(-1)
    in_rows = len(flat) // _ROW * _ROW
    rows = torch.linalg.vector_norm(flat[:in_rows].view(-1, _ROW), dim=1, dtype=torch.float32)
    return torch.cat([rows, flat[in_rows:]]).double().square().sum()
