"""L_policy + lambda * L_world, as lists of terms on the sets of weights that they train."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from comap_jax.data.packing import Examples, Layout
from comap_jax.data.rows import CHUNK, Example, Menus, Rows, Targets, Trees
from comap_jax.errors import UserError
from comap_jax.models import qwen3
from comap_jax.models.attention import TreeAttention
from comap_jax.models.roles import POLICY, ROLES, WORLD_MODEL
from comap_jax.objectives.chunks import Sums, sum_over_chunks
from comap_jax.objectives.formulas import cross_entropy
from comap_jax.objectives.penalties import Penalty
from comap_jax.objectives.term import Decision, Distillation, Scores, Term, as_sampled


@dataclasses.dataclass(frozen=True)
class Objective:
    terms: tuple[Term, ...]
    world_weight: float = 1.0
    #: Both roles train one set of weights.
    shared: bool = False
    #: Multiplies the learning rate of the world model's own weights.
    world_rate_scale: float = 1.0
    penalties: tuple[Penalty, ...] = ()

    def __post_init__(self) -> None:
        if len({term.name for term in self.terms}) < len(self.terms):
            raise UserError("A list of loss terms holds the same term twice.")
        for term in self.terms:
            if getattr(term, "role", None) not in ROLES:
                raise UserError(f"{type(term).__name__}.role must be one of: {', '.join(ROLES)}.")

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles that have weights of their own."""
        return (POLICY,) if self.shared else ROLES

    def coefficient(self, term: Term) -> float:
        return term.weight * (self.world_weight if term.role == WORLD_MODEL else 1.0)

    @functools.cached_property
    def learners(self) -> dict[str, list[Term]]:
        """The terms in force for each set of weights. A set that has none is frozen, and left out."""
        learners: dict[str, list[Term]] = {}
        for term in self.terms:
            if self.coefficient(term) != 0:
                learners.setdefault(self.learner_of(term.role), []).append(term)
        return learners

    @functools.cached_property
    def in_force(self) -> list[Term]:
        return [term for terms in self.learners.values() for term in terms]

    def has(self, kind: type[Term]) -> bool:
        return any(isinstance(term, kind) for term in self.in_force)

    @property
    def teachers(self) -> list[tuple[str, Distillation]]:
        """Each term that has a teacher, after the set of weights that the teacher follows."""
        return [(learner, t) for learner, terms in self.learners.items() for t in terms if isinstance(t, Distillation)]

    @property
    def world_teacher(self) -> Distillation | None:
        """The term whose teacher follows the world model."""
        return next((term for _, term in self.teachers if term.role == WORLD_MODEL), None)

    def learner_of(self, role: str) -> str:
        return POLICY if self.shared else role

    @property
    def penalised(self) -> list[tuple[str, Penalty]]:
        """Each penalty on a set of weights that is trained, after that set."""
        return [(self.learner_of(it.role), it) for it in self.penalties if self.learner_of(it.role) in self.learners]

    @property
    def copies(self) -> dict[str, str]:
        """Each array-for-array companion of a set of weights, by name, and that set."""
        companions = {name: learner for learner, penalty in self.penalised for name in penalty.companions}
        return {term.name: learner for learner, term in self.teachers} | companions

    @property
    def layout(self) -> Layout:
        return {
            learner: {term.name: isinstance(term, Distillation) for term in terms}
            for learner, terms in self.learners.items()
        }

    def examples(self, decision: Decision, roles: Sequence[str] = ROLES) -> Examples:
        terms = (term for term in self.in_force if term.role in roles)
        return [(term.name, term.weighted(example)) for term in terms for example in _checked(term, decision)]


def _checked(term: Term, decision: Decision) -> Iterator[Example]:
    examples = term.examples(decision)
    for example in examples if isinstance(examples, Iterable) else [examples]:
        fits = isinstance(example, Example) and isinstance(example.tokens, tuple) and isinstance(example.prompt, tuple)
        if not (fits and examples is not example and example.prompt and isinstance(example.prompt[0], tuple)):
            raise UserError(
                f"{type(term).__name__}.examples must yield Example(prompt, tokens), with a prompt from "
                f"decision.history and a tuple of ids. It gave {repr(example)[:80]}."
            )
        if example.tokens:
            yield example


def summed_losses(
    model: qwen3.Qwen3,
    terms: list[Term],
    backbone: qwen3.Variables,
    weights: qwen3.Variables,
    teachers: Mapping[str, qwen3.Variables],
    rows: Rows,
    dropout_key: Array,
    behaviour: qwen3.Variables | None = None,
) -> dict[str, Sums]:
    """Each term's loss and statistics, summed over its targets. One pass scores every term, and one each teacher.

    Given the `behaviour` weights that the step began with, a ratio is to their log-probabilities, and the gap to the
    sampler's, from rounding or from lag, is corrected for.
    """
    exact = any(term.needs_exact_probabilities for term in terms)
    sources = jnp.concatenate([rows.targets[term.name].source for term in terms], axis=1)
    read = functools.partial(_read, model, rows.trees, sources)
    hidden = read(backbone | weights, {} if exact else {"dropout": dropout_key})
    student = {"hidden": hidden, "head": weights["head"], **_table(model, weights)}
    frozen = _table(model, backbone)
    old = behaviour and frozen | _as_it_was(model, backbone, behaviour, weights, hidden, read)

    losses = {}
    for term in terms:
        targets = rows.targets[term.name]
        count = jnp.count_nonzero(targets.weight, axis=1).max()
        teacher = student
        if term.name in rows.teachers:
            trees, variables = rows.teachers[term.name], backbone | teachers[term.name]
            taught = functools.partial(_read, model, trees, targets.teacher_source, variables, {})
            with jax.named_scope(f"teacher.{term.name}"):
                teacher = {"hidden": jax.lax.cond(count > 0, taught, lambda: jnp.zeros_like(hidden))}
            teacher |= _table(model, teachers[term.name])
        chunks, fixed = -(-count // CHUNK), jax.lax.stop_gradient(frozen | student)
        gaps = {}
        with jax.named_scope(f"chunks.{term.name}"):
            if old:
                log_probs = functools.partial(_log_probs, model, old, targets, rows.menus, chunks)
                sampled, targets = targets.log_prob, term.corrected(targets, log_probs)
                if term.needs_exact_probabilities:
                    gaps["sampler_gap"] = jnp.sum(jnp.abs(targets.log_prob - sampled) * targets.tally)
            targets = term.prepared(targets, functools.partial(_log_probs, model, fixed, targets, rows.menus, chunks))
        constants = (jax.lax.stop_gradient(teacher), frozen, targets, rows.menus)
        loss = functools.partial(_chunk_loss, term, model)
        with jax.named_scope(f"chunks.{term.name}"):
            total, statistics = sum_over_chunks(loss, student, constants, chunks)
        losses[term.name] = total, statistics | gaps
    return losses


def _as_it_was(model: qwen3.Qwen3, backbone: Any, old: Any, new: Any, hidden: qwen3.Hidden, read: Any) -> Any:
    """Until the weights move, the student's own pass serves. A second would round otherwise, and clip at once."""
    new, hidden = jax.lax.stop_gradient((new, hidden))
    moved = ~jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, old, new))).all()
    with jax.named_scope("behaviour"):
        hidden = jax.lax.cond(moved, lambda: read(backbone | old, {}), lambda: hidden)
    return {"hidden": hidden, **_table(model, old)}


def _read(model: qwen3.Qwen3, trees: Trees, sources: Array, variables: qwen3.Variables, rngs: Any) -> qwen3.Hidden:
    """Only the states at `sources` mean anything."""
    wanted = jnp.put_along_axis(jnp.zeros(trees.tokens.shape, bool), sources, True, axis=1, inplace=False)
    return model.apply(variables, trees.tokens, TreeAttention(trees.positions, trees.ends), None, wanted, rngs=rngs)[0]


def _table(model: qwen3.Qwen3, variables: qwen3.Variables) -> dict[str, Array]:
    """The output embeddings belong to the frozen backbone under LoRA, and to each role otherwise."""
    if "params" not in variables:
        return {}
    # Gathered here, once, and not for every chunk.
    return {"table": model.execution.constrain(qwen3.unembedding(variables), "logit_table")}


def _chunk(targets: Targets, index: Array) -> Targets:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index * CHUNK, CHUNK, 1), targets)


def _outputs(reader: Any, sources: Any, model: qwen3.Qwen3) -> tuple[Array, Array]:
    hidden = jnp.take_along_axis(reader["hidden"], sources[..., None], axis=1, mode="clip")
    return hidden, qwen3.token_logits(hidden, reader["table"], model.token_count, model.execution.native)


def _log_probs(model: qwen3.Qwen3, reader: Any, targets: Targets, menus: Menus, chunks: Array) -> Array:
    """As they were sampled."""

    def write(index: Array, found: Array) -> Array:
        own = _chunk(targets, index)
        logits = as_sampled(_outputs(reader, own.source, model)[1], own, menus)
        return jax.lax.dynamic_update_slice_in_dim(found, -cross_entropy(logits, own.token), index * CHUNK, 1)

    return jax.lax.fori_loop(0, chunks, write, jnp.zeros(targets.token.shape))


def _chunk_loss(term: Term, model: qwen3.Qwen3, student: Any, constants: Any, index: Array) -> Sums:
    teacher, frozen, all_targets, menus = constants
    targets = _chunk(all_targets, index)
    hidden, logits = _outputs(frozen | student, targets.source, model)
    taught = _outputs(frozen | teacher, targets.teacher_source, model)[1]
    scores = Scores(targets, logits, taught, qwen3.revise_logit(hidden, student["head"]), menus)
    if getattr(losses := term.loss(scores), "shape", None) != targets.weight.shape:
        raise UserError(f"{type(term).__name__}.loss must return one loss for each target, shaped as its tokens are.")
    statistics = {name: jnp.sum(values * targets.tally) for name, values in term.statistics(scores).items()}
    return jnp.sum(losses * targets.weight), statistics
