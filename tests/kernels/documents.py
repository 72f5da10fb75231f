import torch


def numbers(*samples):
    """Each sample is given by where its documents start, and where the last one ends."""
    rows = [torch.bucketize(torch.arange(bounds[-1]), torch.tensor(bounds), right=True) for bounds in samples]
    return torch.stack(rows).int()
