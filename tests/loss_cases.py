"""Inputs on which both frameworks' losses are compared with the reference."""

import ml_dtypes
import numpy as np

from tests.reference import losses as reference
from tests.reference.rounding import wide

DTYPES = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float32", "float64"]
_random = np.random.default_rng(0)
_LOGITS, _HIDDEN, _WEIGHT = (_random.normal(size=s) for s in [(2, 5, 1100), (2, 5, 8), (1100, 8)])
_LABELS = _random.integers(1100, size=(2, 5))
_SOME = np.where(np.arange(5) == 2, -100, _LABELS)
_NONE = np.full((2, 5), -100)
_MASK = _SOME >= 0
_A, _B, _C = _random.normal(size=(3, 2, 5))
_BIAS = _random.normal(size=1100)
_TEACHER = [_random.normal(size=s) for s in [(2, 5, 12), (1100, 12)]]
_BANNED = np.arange(1100) < 600
EVERY_OPTION = {"softcap": 5.0, "z_loss": 0.01, "label_smoothing": 0.1}


def _spoiled(x):
    """With NaN in what is ignored."""
    return np.where(_MASK.reshape(2, 5, *[1] * (x.ndim - 2)), x, np.nan)


def _banning(hidden, weight):
    """A head whose first classes have logits of -inf."""
    banned = _BANNED[:, None] & (np.arange(weight.shape[1]) == 0)
    return [np.abs(hidden) + 0.1, np.where(banned, -np.inf, weight)]


# name: (function, floating-point arguments, further arguments, options). A linear loss's third
# floating-point argument is its bias.
CASES = {
    "plain": ("cross_entropy", [_LOGITS], [_LABELS], {}),
    "smoothed": (
        "cross_entropy",
        [_spoiled(_LOGITS)],
        [_SOME],
        {"label_smoothing": 0.1, "reduction": "none"},
    ),
    "own-ignore-index": (
        "cross_entropy",
        [_LOGITS],
        [_LABELS % 3],
        {"ignore_index": 0, "reduction": "sum"},
    ),
    "uint8-labels": ("cross_entropy", [_LOGITS], [np.full((2, 5), 156, np.uint8)], {}),
    "all-ignored": ("cross_entropy", [_LOGITS], [_NONE], {}),
    "no-tokens": ("linear_cross_entropy", [_HIDDEN[:0], _WEIGHT], [_LABELS[:0]], {}),
    "minus-inf": (
        "cross_entropy",
        [np.where(np.arange(1100) < 600, -np.inf, _LOGITS)],
        [600 + _LABELS % 500],
        {},
    ),
    "large-logits": ("cross_entropy", [80 + _LOGITS], [_LABELS], {}),
    "equal-logits": ("cross_entropy", [np.ones(50257)], [np.array(7)], {}),
    "linear": ("linear_cross_entropy", [_spoiled(_HIDDEN), _WEIGHT], [_SOME], {}),
    "linear-smoothed": (
        "linear_cross_entropy",
        [_HIDDEN, _WEIGHT],
        [_SOME],
        {"label_smoothing": 0.2, "reduction": "none"},
    ),
    "linear-all-ignored": ("linear_cross_entropy", [_HIDDEN, _WEIGHT], [_NONE], {}),
    "capped": ("cross_entropy", [_spoiled(4 * _LOGITS)], [_SOME], EVERY_OPTION),
    "linear-every-option": (
        "linear_cross_entropy",
        [_spoiled(_HIDDEN), _WEIGHT, _BIAS],
        [_SOME],
        EVERY_OPTION,
    ),
    "linear-banned-classes": (
        "linear_cross_entropy",
        [_HIDDEN, _WEIGHT, np.where(np.arange(1100) < 600, -np.inf, _BIAS)],
        [600 + _LABELS % 500],
        {},
    ),
    "linear-large-z-loss": ("linear_cross_entropy", [_HIDDEN, _WEIGHT], [_SOME], {"z_loss": 2}),
    "linear-log-probs": (
        "linear_token_log_probs",
        [_HIDDEN, _WEIGHT, _BIAS],
        [_SOME],
        {"softcap": 8, "temperature": 0.7},
    ),
    "linear-hot": ("linear_token_log_probs", [_HIDDEN, _WEIGHT], [_SOME], {"temperature": 2}),
    "entropy": (
        "linear_token_log_probs",
        [_spoiled(_HIDDEN), _WEIGHT, _BIAS],
        [_SOME],
        {"softcap": 8, "temperature": 0.7, "entropy": True},
    ),
    "entropy-banned-classes": (
        "linear_token_log_probs",
        [_HIDDEN, _WEIGHT, np.where(_BANNED, -np.inf, _BIAS)],
        [600 + _LABELS % 500],
        {"entropy": True},
    ),
    "kl": (
        "linear_token_kl",
        [_spoiled(_HIDDEN), _WEIGHT, _spoiled(_TEACHER[0]), _TEACHER[1]],
        [_MASK],
        {"temperature": 2},
    ),
    "kl-reverse": ("linear_token_kl", [_HIDDEN, _WEIGHT, *_TEACHER], [_MASK], {"reverse": True}),
    "kl-teacher-bans": ("linear_token_kl", [_HIDDEN, _WEIGHT, *_banning(*_TEACHER)], [_MASK], {}),
    "kl-both-ban": (
        "linear_token_kl",
        [*_banning(_HIDDEN, _WEIGHT), *_banning(*_TEACHER)],
        [_MASK],
        {"reverse": True},
    ),
    "causal-capped": ("causal_lm_loss", [_LOGITS], [_SOME], {"softcap": 2.0, "z_loss": 1e-3}),
    "reward-per-pair": (
        "pairwise_reward_loss",
        [_A.T, _B.T],
        [(_MASK & (_C > -0.5)).T],
        {"per_pair": True},
    ),
    "actor-grpo": ("ppo_actor_loss", [_A / 2, _B / 2, _C[:, :1]], [_MASK], {}),
    "causal": ("causal_lm_loss", [_LOGITS], [_SOME], {}),
    "causal-each": ("causal_lm_loss", [_LOGITS], [_LABELS], {"reduction": "none"}),
    "log-probs": ("token_log_probs", [_LOGITS], [_SOME], {}),
    "reward": ("pairwise_reward_loss", [40 * _A, _B], [], {}),
    "reward-masked": ("pairwise_reward_loss", [_spoiled(_A), _B], [_MASK], {}),
    "actor": ("ppo_actor_loss", [_spoiled(_A / 2), _B / 2, _C], [_MASK.astype(np.int32)], {}),
    "actor-huge-ratio": ("ppo_actor_loss", [_A, _A - 100 * (_C > 0), _C], [_MASK], {"clip": 0.1}),
    "actor-two-clips": ("ppo_actor_loss", [_A / 2, _B / 2, _C], [_MASK], {"clip": (0.1, 0.6)}),
    "actor-all-masked": ("ppo_actor_loss", [_A, _B, _C], [_NONE > 0], {}),
    "critic": ("ppo_critic_loss", [_A, _spoiled(_B), _C], [_MASK], {"clip": 0.5}),
}
ONE_OF_EACH = ["smoothed", "linear", "causal", "log-probs", "reward-masked", "actor", "critic"]
ONE_OF_EACH += ["linear-every-option", "linear-log-probs", "entropy", "kl", "kl-reverse"]
GRID = [(name, "bfloat16") for name in CASES] + [
    (name, dtype) for name in ONE_OF_EACH for dtype in DTYPES[1:]
]

# (function, arguments, options, message)
BAD_CALLS = [
    ("cross_entropy", [_LOGITS, _LABELS.T], {}, r"labels has shape \(5, 2\)"),
    ("cross_entropy", [_LOGITS, _A], {}, "pass class indices as integers"),
    ("cross_entropy", [_LOGITS, _LABELS], {"reduction": "avg"}, "reduction must be"),
    ("cross_entropy", [_LOGITS, _LABELS], {"label_smoothing": 2}, "label_smoothing must be"),
    ("linear_cross_entropy", [_HIDDEN, _WEIGHT.T, _LABELS], {}, r"weight has shape \(8, 1100\)"),
    ("cross_entropy", [_LOGITS, _LABELS], {"softcap": 0}, "softcap, unless it is None, must"),
    ("causal_lm_loss", [_LOGITS, _LABELS], {"z_loss": -1}, "z_loss must be"),
    ("linear_cross_entropy", [_HIDDEN, _WEIGHT, _LABELS], {"bias": _A}, "bias has shape"),
    ("linear_token_log_probs", [_HIDDEN, _WEIGHT, _LABELS], {"temperature": 0}, "temperature must"),
    ("linear_token_kl", [_HIDDEN, _WEIGHT, _HIDDEN, _WEIGHT[1:]], {}, "1100 classes.* 1099"),
    ("linear_token_kl", [_HIDDEN, _WEIGHT, _HIDDEN[1:], _WEIGHT], {}, "teacher_hidden has shape"),
    ("linear_token_kl", [_HIDDEN, _WEIGHT, _HIDDEN, _TEACHER[1]], {}, "teacher_weight has shape"),
    ("divergent_span", [_LABELS, _LABELS[:, 1:]], {"pad_id": 0}, "rejected_ids has shape"),
    ("divergent_span", [_LABELS, _LABELS], {"pad_id": None}, "pad_id is None"),
    ("ppo_actor_loss", [_A, _B, _C[:, 0], _MASK], {}, "advantages has shape"),
    ("causal_lm_loss", [_LOGITS, _LABELS[:, 1:]], {}, "input_ids has shape"),
    ("pairwise_reward_loss", [_A, _B[:, :1]], {}, "rejected has shape"),
    ("ppo_actor_loss", [_A, _B, _C, _MASK[0]], {}, "mask has shape"),
    ("ppo_critic_loss", [_A, _B, _C, _MASK], {"clip": -1}, "clip must be"),
    ("ppo_critic_loss", [_A, _B, _C, _MASK], {"clip": (0.1, 0.2)}, "clip must be one number"),
    ("ppo_actor_loss", [_A, _B, _C, _MASK], {"clip": (0.1, None)}, "clip must be a number, got"),
    ("ppo_actor_loss", [_A, _B, _C, _MASK], {"clip": (0.1, -1)}, "clip must be 0 or more"),
    (
        "ppo_actor_loss",
        [_A, _B, _C, _MASK],
        {"clip": (0.1, 0.2, 0.3)},
        "clip must be a number or a pair",
    ),
]


# (chosen, rejected, span), with 0 as the padding
SPANS = [
    ("567000", "568900", "001100"),
    ("567890", "560000", "001110"),
    ("005670", "005870", "000110"),  # padded on the left too
    ("560780", "590000", "011110"),  # the padding is also an end of turn
    ("123456", "923456", "111111"),
    ("567000", "567000", "000000"),
]
SPANS = np.array([[list(map(int, row)) for row in rows] for rows in SPANS]).swapaxes(0, 1)


def call(module, function, floats, others, options):
    if function.startswith("linear") and len(floats) == 3:
        floats, options = floats[:2], {**options, "bias": floats[2]}
    if module is reference:
        return getattr(module, function)(*floats, *others, **options)
    xp = module.jnp if hasattr(module, "jnp") else module.torch
    if function == "linear_token_kl":  # which leaves masking to its caller
        return xp.where(others[0], module.linear_token_kl(*floats, **options), 0)
    result = getattr(module, function)(*floats, *others, **options)
    return xp.stack(result) if options.get("entropy") else result


def inputs(name, dtype):
    function, floats, others, options = CASES[name]
    return function, [x.astype(getattr(ml_dtypes, dtype, dtype)) for x in floats], others, options


def assert_matches_reference(name, dtype, loss, grads, scale=1.0):
    """`grads` are those of `scale` times the sum of `loss`, for each floating-point argument."""
    function, floats, others, options = inputs(name, dtype)
    others = [x.astype(np.int64) for x in others]
    expected, expected_grads = call(reference, function, [*map(wide, floats)], others, options)
    assert loss.dtype == (np.float64 if dtype == "float64" else np.float32)
    np.testing.assert_allclose(
        loss, expected, rtol=1e-12 if dtype == "float64" else 2e-6, strict=False
    )
    assert loss.shape == np.shape(expected)
    info = ml_dtypes.finfo(floats[0].dtype)
    for grad, exact in zip(grads, expected_grads, strict=False):
        assert grad.dtype == floats[0].dtype
        rtol, exact = max(float(info.eps), 1e-11 if dtype == "float64" else 1e-5), scale * exact
        # In the products, each term is rounded as the inputs are.
        summed = rtol * np.abs(exact).max(initial=0) if function.startswith("linear") else 0
        # A probability can cancel against its smoothed target.
        summed += min(rtol, 1e-5) * scale * options.get("label_smoothing", 0) / _LOGITS.shape[-1]
        np.testing.assert_allclose(
            wide(grad), exact, rtol, max(float(info.smallest_subnormal), summed, 1e-37)
        )
