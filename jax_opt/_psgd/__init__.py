"""PSGD-Kron (Xi-Lin Li's preconditioned SGD, in its Kronecker whitening form).

Each axis of a tensor has a factor Q, dense or diagonal. The preconditioner P applies QᵀQ
along every axis, and the factors are fitted so that P(momentum) has unit covariance.

    _plan        which factors a leaf gets
    _apply       P(x), and the clip
    _fit         one step of the factors toward whitening
    _procrustes  the rotation that keeps a dense factor near symmetric
    _norms       the norms that those two need
    _method      a layer's fit and direction, as `jax_opt._matrix` takes them
    _optimizer   the transformation
    _presets     the public functions
    _settings    checks of their arguments
"""
