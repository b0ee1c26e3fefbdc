"""Adam, and the rules that change one line of it: AdamW, AMSGrad, Nadam, NadamW and LAMB."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxopt_suite.arrays.norms import root
from jaxopt_suite.arrays.powers import power
from jaxopt_suite.engine.arithmetic import (
    bias,
    corrected,
    limited,
    moments,
    scaled_momentum,
    trust_ratio,
)
from jaxopt_suite.engine.block import RuleFn
from jaxopt_suite.engine.from_rule import CommonOptions, RuleOptions
from jaxopt_suite.extend import Context, Hyperparam, Optimizer, Selector, Slot, Slots, from_rule
from jaxopt_suite.optimizers._arguments import flags, slot_dtype, with_common_options


def _direction(m_hat: jax.Array, v_hat: jax.Array, h: Context) -> jax.Array:
    eps = h.eps / root(bias(h.b2, h.step)) if h.eps_uncorrected else h.eps
    return m_hat / (root(v_hat + h.eps_root) + eps)


def _adam(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    m, v = moments(grad, slots, h.b1, h.b2)
    descent = scaled_momentum(m, grad, h, -h.learning_rate)
    return _direction(descent, corrected(v, h.b2, h.step), h), slots


def _amsgrad(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    m, v = moments(grad, slots, h.b1, h.b2)
    m_hat = corrected(m, h.b1, h.step) if h.bias_correction_mu else m
    if h.bias_correction_nu and not h.max_uncorrected:
        v = corrected(v, h.b2, h.step)
    v_hat = slots["max_second_moment"] = jnp.maximum(slots["max_second_moment"], v)
    if h.bias_correction_nu and h.max_uncorrected:
        v_hat = corrected(v_hat, h.b2, h.step)
    return -h.learning_rate * _direction(m_hat, v_hat, h), slots


def _scheduled_nadam(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    m, v = moments(grad, slots, h.b1, h.b2)

    def scheduled(step: jax.Array) -> jax.Array:
        return h.b1 * (1 - power(0.96, h.momentum_decay * step) / 2)

    mu, mu_next = scheduled(h.step), scheduled(h.step + 1)
    product = slots["momentum_product"] = slots["momentum_product"] * scheduled(h.leaf_step)
    if h.step.ndim:  # A new row's product dies away before μ moves much, so its middle one serves.
        own = power(scheduled((h.step + 1) / 2), h.step)
        product = jnp.where(h.step < h.leaf_step, own, product)
    m_hat = mu_next / (1 - product * mu_next) * m + (1 - mu) / (1 - product) * limited(grad)
    return -h.learning_rate * _direction(m_hat, corrected(v, h.b2, h.step), h), slots


def _lamb(grad: jax.Array, slots: Slots, h: Context) -> tuple[jax.Array, Slots]:
    m, v = moments(grad, slots, h.b1, h.b2)
    direction = _direction(corrected(m, h.b1, h.step), corrected(v, h.b2, h.step), h)
    direction += h.weight_decay * h.param
    return -h.learning_rate * trust_ratio(direction, h) * direction, slots


def _family(
    rule: RuleFn,
    name: str,
    hyperparams: dict[str, Hyperparam],
    mu_dtype: DTypeLike | None,
    switches: dict[str, bool],
    more_slots: dict[str, Slot] | None = None,
    /,
    **common: Any,
) -> Optimizer:
    dtype = slot_dtype(name, "mu_dtype", mu_dtype)
    slots = {"momentum": Slot(dtype=dtype), "second_moment": Slot(kind="magnitude")}
    return from_rule(
        rule,
        name=name,
        reach="row" if rule is _lamb else "element",
        needs_scratch=rule is _lamb,
        hyperparams=hyperparams,
        slots=slots | (more_slots or {}),
        options={"mu_dtype": dtype, **flags(name, **switches)},
        **common,
    )


@with_common_options
def adam(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    eps_uncorrected: bool = False,
    **common: Unpack[RuleOptions],
) -> Optimizer:
    """Adam. A drop-in for `optax.adam`.

        m ← β₁·m + (1 − β₁)·g        m̂ = m / (1 − β₁ᵗ)
        v ← β₂·v + (1 − β₂)·g²       v̂ = v / (1 − β₂ᵗ)
        w ← w − η·m̂ / (√(v̂ + ε_root) + ε)

    Args:
        learning_rate: η.
        b1: β₁.
        b2: β₂.
        eps: ε.
        eps_root: ε_root.
        mu_dtype: The dtype in which m is stored. It overrides `state_dtype`.
        nesterov: Whether to use Nesterov momentum, as in `optax.nadam`.
        eps_uncorrected: Whether ε is added before v's bias correction, as in TensorFlow and Keras.
        **common: The options of every rule; see `from_rule`.

    Example:
        >>> opt, w = js.adam(0.125), jnp.zeros(2)
        >>> opt.apply(jnp.array([1e-3, -50.0]), opt.init(w), w)[0].round(3).tolist()
        [-0.125, 0.125]

    Kingma and Ba, 2015.
    """
    hyperparams = dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, eps_root=eps_root)
    switches = dict(nesterov=nesterov, eps_uncorrected=eps_uncorrected)
    return _family(_adam, "adam", hyperparams, mu_dtype, switches, **common)


@with_common_options
def adamw(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyperparam | None = 1e-4,
    mask: Selector | None = None,
    *,
    nesterov: bool = False,
    eps_uncorrected: bool = False,
    **common: Unpack[CommonOptions],
) -> Optimizer:
    """Adam with decoupled weight decay. A drop-in for `optax.adamw`.

    Each update also subtracts η·`weight_decay`·w from the leaves that the selector `mask` picks.
    The other arguments are those of `adam`.

    Loshchilov and Hutter, 2019.
    """
    hyperparams = dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, eps_root=eps_root)
    switches = dict(nesterov=nesterov, eps_uncorrected=eps_uncorrected)
    decay = dict(weight_decay=weight_decay, mask=mask)
    return _family(_adam, "adamw", hyperparams, mu_dtype, switches, **decay, **common)


@with_common_options
def amsgrad(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    max_uncorrected: bool = False,
    eps_uncorrected: bool = False,
    **common: Unpack[RuleOptions],
) -> Optimizer:
    """Adam with the running maximum of v̂ in place of v̂. A drop-in for `optax.amsgrad`.

    `bias_correction_mu` and `bias_correction_nu` switch the corrections of m and v. With
    `max_uncorrected` the maximum is taken of v and corrected afterwards, as in Keras and PyTorch.
    The other arguments are those of `adam`.

    Reddi, Kale and Kumar, 2018.
    """
    hyperparams = dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, eps_root=eps_root)
    switches = dict(
        bias_correction_mu=bias_correction_mu,
        bias_correction_nu=bias_correction_nu,
        max_uncorrected=max_uncorrected,
        eps_uncorrected=eps_uncorrected,
    )
    maximum = {"max_second_moment": Slot(kind="magnitude")}
    return _family(_amsgrad, "amsgrad", hyperparams, mu_dtype, switches, maximum, **common)


@with_common_options
def nadam(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    momentum_decay: Hyperparam | None = None,
    eps_uncorrected: bool = False,
    **common: Unpack[RuleOptions],
) -> Optimizer:
    """Adam with Nesterov momentum. A drop-in for `optax.nadam`.

    With `momentum_decay` ψ it is the rule of Keras and PyTorch instead, whose momentum warms up:

        μₜ = β₁·(1 − 0.96^(ψt) / 2)        Πₜ = μ₁⋯μₜ
        m̂ = μₜ₊₁·m / (1 − Πₜ₊₁) + (1 − μₜ)·g / (1 − Πₜ)

    The other arguments are those of `adam`.

    Dozat, 2016.
    """
    hyperparams = dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, eps_root=eps_root)
    switches = dict(nesterov=nesterov, eps_uncorrected=eps_uncorrected)
    if momentum_decay is None:
        return _family(_adam, "nadam", hyperparams, mu_dtype, switches, **common)
    if not nesterov:
        raise ValueError("nadam: momentum_decay needs nesterov=True")
    hyperparams["momentum_decay"] = momentum_decay
    product = {"momentum_product": Slot(1.0, "scalar")}
    return _family(_scheduled_nadam, "nadam", hyperparams, mu_dtype, switches, product, **common)


@with_common_options
def nadamw(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-8,
    eps_root: Hyperparam = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Hyperparam | None = 1e-4,
    mask: Selector | None = None,
    *,
    nesterov: bool = True,
    eps_uncorrected: bool = False,
    **common: Unpack[CommonOptions],
) -> Optimizer:
    """`adamw` with Nesterov momentum. A drop-in for `optax.nadamw`."""
    hyperparams = dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, eps_root=eps_root)
    switches = dict(nesterov=nesterov, eps_uncorrected=eps_uncorrected)
    decay = dict(weight_decay=weight_decay, mask=mask)
    return _family(_adam, "nadamw", hyperparams, mu_dtype, switches, **decay, **common)


@with_common_options
def lamb(
    learning_rate: Hyperparam,
    b1: Hyperparam = 0.9,
    b2: Hyperparam = 0.999,
    eps: Hyperparam = 1e-6,
    eps_root: Hyperparam = 0.0,
    weight_decay: Hyperparam | None = 0.0,
    mask: Selector | None = None,
    *,
    mu_dtype: DTypeLike | None = None,
    eps_uncorrected: bool = False,
    **common: Unpack[CommonOptions],
) -> Optimizer:
    """Adam with each leaf's step scaled to its weight's norm. A drop-in for `optax.lamb`.

        u = m̂ / (√v̂ + ε) + λ·w
        w ← w − η·u·‖w‖ / ‖u‖

    The ratio is 1 if either norm is 0. The decay shown is `decay_mode="inner"`, the default here;
    Keras uses `"before"`. The other arguments are those of `adamw`.

    You et al., 2020.
    """
    hyperparams = dict(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, eps_root=eps_root)
    switches = dict(eps_uncorrected=eps_uncorrected)
    decay = dict(weight_decay=weight_decay, mask=mask, inner_decay=True)
    return _family(_lamb, "lamb", hyperparams, mu_dtype, switches, **decay, **common)
