"""SGD and Adam as torch.optim defines them, and Lion as optax does.

Each returns (weight, *moments) after one step. `t` counts the steps already taken. Adam's second
moments go in and out as square roots.
"""

import numpy as np


def unscale_and_clip(grads, grad_scale=1.0, max_grad_norm=None):
    grads = [g / grad_scale for g in grads]
    norm = np.sqrt(sum(np.sum(g**2) for g in grads))
    if max_grad_norm is None or norm <= max_grad_norm:
        return grads
    return [g * max_grad_norm / norm for g in grads]


def sgd(t, g, p, m=None, *, lr, momentum=0.0, dampening=0.0, nesterov=False, weight_decay=0.0):
    g = g + weight_decay * p
    if momentum == 0:
        return (p - lr * g,)
    m = g if t == 0 else momentum * m + (1 - dampening) * g
    return p - lr * (g + momentum * m if nesterov else m), m


def adam(t, g, p, m, root, peak=None, *, weight_decay=0.0, **options):
    return adamw(t, g + weight_decay * p, p, m, root, peak, weight_decay=0.0, **options)


def adamw(t, g, p, m, root, peak=None, *, lr, weight_decay, b1=0.9, b2=0.999, eps=1e-8, **variants):
    m = b1 * m + (1 - b1) * g
    v = b2 * root**2 + (1 - b2) * g**2
    second = [v, np.maximum(peak**2, v)] if variants.get("amsgrad") else [v]
    m_hat, v_hat = m / (1 - b1 ** (t + 1)), second[-1] / (1 - b2 ** (t + 1))
    if variants.get("nesterov"):
        m_hat = b1 * m / (1 - b1 ** (t + 2)) + (1 - b1) * g / (1 - b1 ** (t + 1))
    denominator = np.sqrt(v_hat + variants.get("eps_root", 0)) + eps
    return p * (1 - lr * weight_decay) - lr * m_hat / denominator, m, *map(np.sqrt, second)


def lion(t, g, p, m, *, lr, weight_decay, b1=0.9, b2=0.99):
    return p - lr * (np.sign(b1 * m + (1 - b1) * g) + weight_decay * p), b2 * m + (1 - b2) * g
