import torch


def holding(*grads):
    """Parameters with these gradients: tensors as they are, lists as float32, or None."""
    parameters = []
    for grad in grads:
        grad = torch.tensor(grad, dtype=torch.float32) if isinstance(grad, list) else grad
        like = torch.zeros(2) if grad is None else grad
        parameter = torch.nn.Parameter(torch.ones(like.shape, dtype=like.dtype, device=like.device))
        parameter.grad = grad
        parameters.append(parameter)
    return parameters


def grads_of(parameters):
    return [p.grad for p in parameters]


def mlp(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)
    return torch.nn.Sequential(*layers).to(dtype)


def batch(step, size=4):
    return torch.randn(size, 6, generator=torch.Generator().manual_seed(step))


# The methods by which the host reads a tensor, and so waits for its device.
READS = {"tolist", "numpy", "item", "__bool__", "__float__", "__int__"}
