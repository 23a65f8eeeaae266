"""PSGD-Kron on one tensor, written for clarity: every Gram matrix is formed, in float64."""

import numpy as np


def precondition(factors, x):
    for axis, q in enumerate(factors):
        q = np.diag(q) if q.ndim == 1 else q
        x = np.moveaxis(np.tensordot(q.T @ q, x, (1, axis)), 0, axis)
    return x


def rms(x):
    return np.sqrt(np.mean(x**2))


def norm_bound(matrix, probes):
    """The most that the matrix stretches a probe, after four power iterations."""
    rows = probes[:, : len(matrix)] @ np.linalg.matrix_power(matrix, 4)
    lengths = np.linalg.norm(rows, axis=1)
    return np.max(np.linalg.norm(rows @ matrix, axis=1) / lengths) if lengths.all() else 0.0


def procrustes(q, probes):
    r = (q.T - q) / max(norm_bound(q.T - q, probes), 1e-8)
    slope, curvature = np.trace(r @ q), np.trace(r @ r @ q)
    a = np.clip(-slope / curvature, 0, 1 / 8) if curvature < 0 else 1 / 8
    return q + a * r @ q + a**2 / 2 * r @ r @ q


def fit(factors, lipschitz, m, z, probes, *, rate, beta_lip, damping, scale_free):
    """Returns the new factors and Lipschitz bounds."""
    if scale_free:
        damping = damping * rms(m)
    y = precondition(factors, m + (damping + 1e-7 * np.abs(m)) * z)
    if scale_free and not lipschitz.any():
        factors, y = [q * rms(y) ** (-0.5 / len(factors)) for q in factors], y / rms(y)

    new, bounds = [], []
    for axis, q in enumerate(factors):
        rows = np.moveaxis(y, axis, 0).reshape(len(q), -1)
        gram, nu = rows @ rows.T, rows.shape[1]
        ell = (np.max(np.diag(gram)) if q.ndim == 1 else norm_bound(gram, probes)) + nu
        bounds.append(max(beta_lip * lipschitz[axis] + (1 - beta_lip) * ell, ell))
        if q.ndim == 1:
            new.append(q - rate / bounds[-1] * (np.diag(gram) - nu) * q)
        else:
            new.append(procrustes(q - rate / bounds[-1] * (gram @ q - nu * q), probes))
    peaks = [np.abs(q).max() for q in new]
    shared = np.exp(np.mean(np.log(peaks)))
    return [q * shared / peak for q, peak in zip(new, peaks, strict=True)], np.array(bounds)


def new_momentum(g, p, m, *, momentum, weight_decay, method):
    return momentum * m + (1 - momentum) * (g + weight_decay * p if method == "l2" else g)


def new_weight(p, m, factors, *, lr, weight_decay, method, max_update_rms):
    u = precondition(factors, m)
    if max_update_rms:
        u = u * min(1, max_update_rms / max(rms(u), 1e-7))
    shrink = weight_decay * {"decoupled": lr, "independent": 1, "palm": lr**2, "l2": 0}[method]
    return p * (1 - shrink) - lr * u.reshape(p.shape)
