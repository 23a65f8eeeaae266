import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jax_opt
import torch_bridge
from tests.helpers import assert_same_bits, bits, normal

CPU = torch.device("cpu")


def to_torch(array):
    array = np.asarray(array)
    return torch.tensor(array.astype(np.float64)).to(getattr(torch, array.dtype.name))


def to_numpy(tensor):
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return tensor.detach().cpu().double().numpy().astype(dtype)


def jax_on_torchs_device():
    return jax.default_device(jax.devices(torch.get_default_device().type)[0])


def parameters(shapes=((5, 7), (3, 1)), dtype="bfloat16"):
    return [torch.nn.Parameter(to_torch(normal(i, shape, dtype))) for i, shape in enumerate(shapes)]


def set_grads(params, t):
    for i, p in enumerate(params):
        p.grad = to_torch(normal([t, i, 1], tuple(p.shape), "bfloat16")).to(p.dtype)


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def train(optimizer, steps):
    for t in steps:
        set_grads(params_of(optimizer), t)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    """A copy of the weights and state."""
    everything = params_of(optimizer), optimizer.state_dict()["state"]
    return jax.tree.map(lambda x: to_numpy(x) if torch.is_tensor(x) else np.array(x), everything)


def assert_same_tensors(a, b):
    assert_same_bits(*jax.tree.map(to_numpy, (a, b)))


def assert_as_on_the_cpu(got, expected, device):
    """Bit for bit on the stand-in. A GPU's root and division are approximate."""
    if device == CPU:
        assert_same_bits(got, expected)
        return
    for x, y in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        if x.itemsize > 1:  # one int8 code may move several others
            np.testing.assert_allclose(x.astype(float), y.astype(float), rtol=2**-6, atol=1e-5)
        assert x.itemsize > 2 or np.sum(bits(x) != bits(y)) <= 2 + 5e-3 * x.size


def on_both(device, run):
    """`run(backend)` gives the same with the Triton kernel as with the CPU's."""
    with torch.device("cpu"):
        expected = run("cpu")
    assert_as_on_the_cpu(run("triton"), expected, device)


def shifted(x, by=1):
    """The same values, at an unaligned address."""
    return torch.cat([x.new_zeros(by), x.flatten()])[by:].view_as(x)


def rounded_lion(rate):
    return jax_opt.with_stochastic_rounding(optax.lion(rate))


MAKERS = {
    "sgd": lambda params, **options: torch_bridge.SRSGD(params, 0.01, 0.9, **options),
    "adamw": lambda params, **options: torch_bridge.SRAdamW(params, 0.01, **options),
    "lion": lambda params, **options: torch_bridge.SRLion(params, 0.01, **options),
    "kron": lambda params, **options: torch_bridge.PSGDKron(params, 0.01, **options),
    "muon": lambda params, **options: torch_bridge.SRMuon(params, 0.01, **options),
    "optax": lambda params, **options: torch_bridge.OptaxOptimizer(
        params, rounded_lion, 0.01, **options
    ),
}
