"""The kernels that work on lists of tensors."""

import torch


def multi_tensor_adam(chunk_size, noop, lists, lr, beta1, beta2, eps, step, decoupled, corrects_bias, weight_decay):
    assert decoupled and corrects_bias and len(lists) == 4, "the stand-in has AdamW without masters of its own"
    for grad, weight, stored_mean, stored_square in zip(*lists, strict=True):
        mean = beta1 * stored_mean.float() + (1 - beta1) * grad
        square = beta2 * stored_square.float() + (1 - beta2) * grad.square()
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight -= lr * (update + weight_decay * weight)
        stored_mean.copy_(mean)
        stored_square.copy_(square)


def multi_tensor_sgd(chunk_size, noop, lists, weight_decay, momentum, dampening, lr, nesterov, is_first, *unused):
    assert not dampening and not nesterov
    for grad, weight, velocity in zip(*lists, strict=True):
        velocity.copy_(grad + weight_decay * weight + (0 if is_first else momentum * velocity))
        weight -= lr * velocity


def multi_tensor_l2norm(chunk_size, noop, lists, per_tensor=None):
    norms = torch.stack([torch.linalg.vector_norm(tensor.float()) for tensor in lists[0]])
    return torch.linalg.vector_norm(norms).reshape(1), norms


def multi_tensor_scale(chunk_size, noop, lists, scale):
    for source, target in zip(*lists, strict=True):
        target.copy_((source * scale).view_as(target))


KERNELS = {
    "multi_tensor_adam": multi_tensor_adam,
    "multi_tensor_sgd": multi_tensor_sgd,
    "multi_tensor_l2norm": multi_tensor_l2norm,
    "multi_tensor_scale": multi_tensor_scale,
    "multi_tensor_scale_tensor": multi_tensor_scale,
}
