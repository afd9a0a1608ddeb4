"""The state of training, and the one compiled step that advances it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from longchar.batch import Batch
from longchar.config import RunConfig
from longchar.errors import UserError
from longchar.mesh import batch_sharding, replicated, shardings_of
from longchar.models.config import ModelConfig
from longchar.models.front_ends import front_end_of
from longchar.models.layers import for_training, precision_of
from longchar.models.losses import LossTerm
from longchar.models.transformer import (
    Transformer,
    init_params,
    kinds_of,
    param_declarations,
    with_sharding,
)
from longchar.training.freezing import Frozen, overlaid
from longchar.training.objectives.base import Objective
from longchar.training.optimizer import UpdateRule, make_optimizer
from longchar.training.transfer import rate_factor

# Names its operations in a profile, and in `longchar plan`.
OPTIMIZER_SCOPE = "optimizer"

Loss = Callable[[Transformer, Batch], dict[str, LossTerm]]


class TrainState(NamedTuple):
    params: Any
    optimizer: Any


class StepMetrics(NamedTuple):
    loss_terms: dict[str, Float[Array, ""]]
    gradient_norm: Float[Array, ""]
    text_bytes: Float[Array, ""]


class Trainer:
    """Creates and updates sharded state. Call its functions under `jax.set_mesh(mesh)`.

    Attributes:
      shapes: the state's shapes and shardings.
      init: `(seed, given) -> state`, which consumes the `given` weights, and draws the others.
      step: `(state, batch, seed, step, rate) -> (state, metrics)`, which consumes `state`.
      weight_norm: `(params) -> norm`.
    """

    def __init__(
        self,
        model: ModelConfig,
        loss: Loss,
        rule: UpdateRule,
        accumulation: int,
        frozen: Frozen,
        mesh: Mesh,
    ) -> None:
        self.model, self.loss, self.accumulation, self.frozen = model, loss, accumulation, frozen
        declarations = param_declarations(model)
        factors = {at: rate_factor(model, rule.name, at, kind) for at, kind in declarations.items()}
        self._optimizer = functools.partial(
            make_optimizer,
            rule,
            declarations=declarations,
            rate_factors=factors if rule.transfer else None,
            matmul_type=precision_of(model).matmuls,
        )
        self.shapes: TrainState = with_sharding(model, jax.eval_shape(self._init, 0), mesh)
        state, everywhere = shardings_of(self.shapes), replicated(mesh)
        self.init = jax.jit(self._init, out_shardings=state, donate_argnums=1)
        self.weight_norm = jax.jit(optax.tree.norm)
        self.step = jax.jit(
            self._step,
            in_shardings=(state, batch_sharding(mesh), everywhere, everywhere, everywhere),
            out_shardings=(state, everywhere),
            donate_argnums=0,
        )

    def _init(self, seed: Array, given: Any = None) -> TrainState:
        params = overlaid(init_params(self.model, jax.random.key(seed)), given or {})
        return TrainState(params, self._optimizer(0.0).init(self.frozen.trained(params)))

    def _step(
        self, state: TrainState, batch: Batch, seed: Array, step: Array, rate: Array
    ) -> tuple[TrainState, StepMetrics]:
        key = jax.random.fold_in(jax.random.key(seed), step)
        trained = self.frozen.trained(state.params)
        gradients, terms = self._gradients(state.params, batch, key)
        with jax.named_scope(OPTIMIZER_SCOPE):
            updates, optimizer = self._optimizer(rate).update(gradients, state.optimizer, trained)
        # Weight decay and momentum would move a weight even without a gradient.
        trained = optax.apply_updates(trained, self.frozen.in_low_layers(updates, jnp.zeros_like))
        metrics = StepMetrics(terms, optax.tree.norm(gradients), batch.text_bytes.sum(dtype=float))
        return TrainState(overlaid(state.params, trained), optimizer), metrics

    def _gradients(self, params: Any, batch: Batch, key: Array) -> tuple[Any, dict[str, Array]]:
        """The gradient of the loss for the weights that are trained, and the loss's terms."""
        trained = self.frozen.trained(params)

        @functools.partial(jax.grad, has_aux=True)
        def share(trained: Any, part: Batch, key: Array, whole: Any = None) -> Any:
            trained = self.frozen.in_low_layers(trained, jax.lax.stop_gradient)
            terms = self._terms(overlaid(params, trained), part, key)
            divisors = {name: term.divisor for name, term in (whole or terms).items()}
            means = {
                name: terms[name].total / jnp.where(n > 0, n, 1) for name, n in divisors.items()
            }
            return sum(means.values()), means

        if self.accumulation == 1:
            return share(trained, batch, key)
        # Every micro-batch divides by the whole batch's count, so each target weighs the same.
        # Only the divisors are used, and the compiler drops the rest.
        whole = self._terms(params, batch, key)

        def add_share(total: Any, part_and_key: Any) -> tuple[Any, None]:
            return optax.tree.add(total, share(trained, *part_and_key, whole)), None

        # Micro-batches take every n-th row, which leaves each row on its device.
        count = self.accumulation
        parts = jax.tree.map(
            lambda x: x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1), batch
        )
        zero = optax.tree.zeros_like(trained), {name: jnp.zeros(()) for name in whole}
        return jax.lax.scan(add_share, zero, (parts, jax.random.split(key, count)))[0]

    def _terms(self, params: Any, batch: Batch, key: Array) -> dict[str, LossTerm]:
        """The objective's terms, and the front end's."""
        loss: Any = nn.apply(self.loss, Transformer(self.model), mutable="losses")
        rngs = {"dropout": key} if self.model.dropout else None
        terms, sown = loss({"params": params}, batch, rngs=rngs)
        if not _are_terms(terms):
            name = getattr(self.loss, "__qualname__", "the objective's loss")
            raise UserError(f"{name} must give a dict of longchar.LossTerm, each of two scalars")
        extra = {name: first for name, (first, *_) in sown.get("losses", {}).items()}
        if extra and not _are_terms(extra):
            name = front_end_of(self.model).__name__
            raise UserError(f"the losses of {name}.__call__ must be longchar.LossTerm of scalars")
        return terms | extra


def _are_terms(terms: Any) -> bool:
    if not isinstance(terms, dict) or not terms:
        return False
    return all(isinstance(t, LossTerm) and not any(map(jnp.ndim, t)) for t in terms.values())


@functools.lru_cache(maxsize=8)
def _shared_trainer(kinds: Any, *arguments: Any) -> Trainer:
    return Trainer(*arguments)


def trainer_for(config: RunConfig, objective: Objective, mesh: Mesh) -> Trainer:
    """Runs of one shape get the same trainer, and so compile once."""
    rule, frozen = UpdateRule.of(config.optimizer), Frozen.of(config, objective.frozen)
    return _shared_trainer(
        kinds_of(config.model),
        for_training(config.model),
        objective.loss,
        rule,
        config.train.accumulation,
        frozen,
        mesh,
    )
