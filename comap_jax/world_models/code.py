"""A world model that is a PDDL domain. The policy writes it, our engine runs it, and its mistakes drive repair.

The predicates are those of the player's facts, and the model writes an action for each form of command. Nothing that
it writes is executed as Python.
"""

import collections
import dataclasses
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from comap_jax.data.episode import Episode, Text
from comap_jax.data.history import History
from comap_jax.envs.protocol import Language
from comap_jax.envs.shared.pddl.domain import Action, read_domain
from comap_jax.envs.shared.pddl.formulas import GameError
from comap_jax.envs.shared.pddl.relations import Relation, type_predicate
from comap_jax.world_models.atoms import Atom, as_atom, as_text, things_in, written
from comap_jax.world_models.beliefs import Beliefs, as_delta
from comap_jax.world_models.protocol import Ask, PredictionContext

#: `things` are words, `predicates` have their arities, and `actions` their PDDL.
Domain = dict[str, Any]
State = frozenset[Atom]
_SHOWN = 3


class _Transition(NamedTuple):
    before: State
    arguments: tuple[str, ...]
    after: State


@dataclasses.dataclass(frozen=True)
class CodeWorldModel:
    writes: ClassVar[str] = "PDDL"
    #: How often in a round an action may be written or repaired.
    attempts: ClassVar[int] = 3
    #: The commonest forms of command get an action, which is tested on this many transitions.
    actions: ClassVar[int] = 12
    transitions: ClassVar[int] = 64

    async def predict(self, context: PredictionContext, history: History, action: Text) -> Text:
        """The change in the player's facts. A command that has no action changes nothing."""
        domain, known = context.memory, Beliefs.of(context.language, history.task, history.past).known
        after = known
        name, arguments = as_atom(action.text, domain["things"] if domain else ())
        if domain and name in domain["actions"]:
            atoms = {fact: as_atom(fact, domain["things"]) for fact in known}
            before = frozenset(atoms.values())
            state = _run(_compiled(domain["actions"][name], domain["predicates"]), before, arguments)
            after = frozenset({fact for fact in known if atoms[fact] in state} | set(map(as_text, state - before)))
        prediction = history.prompts.observation(as_delta(known, after))
        return Text(prediction.text, prediction.ids[: history.prompts.settings.prediction_tokens])

    async def learn(self, memory: Domain | None, episodes: Sequence[Episode], language: Language, ask: Ask) -> Domain:
        accepted = (s.action.text for e in episodes for s in e.steps if not language.refuses(s.observation.text))
        things = memory["things"] if memory and memory["actions"] else sorted(things_in(accepted))
        seen: dict[str, dict[_Transition, None]] = collections.defaultdict(dict)
        for name, transition in _transitions(episodes, language, things):
            seen[name][transition] = None
        atoms = {atom for each in seen.values() for it in each for atom in it.before | it.after if atom[0]}
        predicates = (memory["predicates"] if memory else {}) | {name: len(row) for name, row in sorted(atoms)}
        actions = dict(memory["actions"] if memory else {})
        effective = (name for name, each in seen.items() if name and any(it.before != it.after for it in each))
        for name in sorted(effective, key=lambda name: -len(seen[name]))[: self.actions]:
            tests = list(seen[name])[: self.transitions]
            if source := await self._write(name, actions.get(name, ""), predicates, tests, ask):
                actions[name] = source
        return {"things": things, "predicates": predicates, "actions": actions}

    async def _write(
        self, name: str, best: str, predicates: Mapping[str, int], tests: Sequence[_Transition], ask: Ask
    ) -> str:
        """The best action so far, or "" if none does better than changing nothing."""
        latest, (best_score, faults) = best, _test(best, predicates, tests)
        for attempt in range(self.attempts):
            if not faults:
                break
            declared = written((it, tuple(f"?a{n}" for n in range(arity))) for it, arity in predicates.items())
            parameters = " ".join(f"?p{n}" for n in range(len(tests[0].arguments)))
            request = (
                f"The predicates are: {declared}",
                *([f"Attempt {attempt} was: {latest}"] if latest else []),
                *faults[:_SHOWN],
                f"Write (:action {name} :parameters ({parameters}) :precondition ... :effect ...) in PDDL, with no "
                "types, to agree with this. It may have further parameters.",
            )
            latest = _first_action(await ask("\n".join(request)))
            score, faults = _test(latest, predicates, tests)
            best, best_score = (latest, score) if score > best_score else (best, best_score)
        return best


def _transitions(episodes: Sequence[Episode], language: Language, things: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for episode in episodes:
        beliefs = Beliefs.of(language, episode.opening.text)
        for step in episode.steps:
            known, beliefs = beliefs.known, beliefs.after(step.observation.text)
            before, after = (frozenset(as_atom(fact, things) for fact in facts) for facts in (known, beliefs.known))
            name, arguments = as_atom(step.action.text, things)
            yield name, _Transition(before, arguments, after)


def _test(source: str, predicates: Mapping[str, int], tests: Sequence[_Transition]) -> tuple[float, list[str]]:
    """An action's mean Delta-F1, and what it gets wrong."""
    try:
        action = _compiled(source, predicates) if source else None
    except (GameError, RecursionError) as error:
        return -1.0, [f"It cannot be read: {error}", *_test("", predicates, tests)[1]]
    scores, faults = [], []
    for before, arguments, after in tests:
        predicted = _run(action, before, arguments) if action else before
        ours, real = predicted ^ before, after ^ before
        scores.append(2 * len(ours & real) / (len(ours) + len(real)) if ours or real else 1.0)
        if predicted != after:
            faults.append(
                f"With {' '.join(arguments) or 'no arguments'}, in the state {written(before)}, the result should be "
                f"{written(after)}, and not {written(predicted)}"
            )
    return statistics.fmean(scores), faults


def _first_action(text: str) -> str:
    """From "(:action" to its closing bracket, or as far as the text goes."""
    text, depth = text.lower()[max(0, text.lower().find("(:action")) :], 0
    for bracket in re.finditer(r"[()]", text):
        if not (depth := depth + (1 if bracket[0] == "(" else -1)):
            return text[: bracket.end()]
    return text


def _compiled(source: str, predicates: Mapping[str, int]) -> Action:
    declared = written((name, tuple(f"?a{n}" for n in range(arity))) for name, arity in predicates.items())
    actions = read_domain(f"(define (domain learnt) (:predicates {declared}) {source})").actions
    if len(actions) != 1:
        raise GameError("expected one (:action ...)")
    return actions[0]


def _run(action: Action, state: State, arguments: tuple[str, ...]) -> State:
    """The command gives the first parameters, and the precondition finds the rest."""
    rows = collections.defaultdict(list)
    for name, row in sorted(state):
        rows[name].append(row)
    objects = sorted({*arguments, *(thing for _, row in state for thing in row)})
    world = {name: Relation(own) for name, own in rows.items()}
    world[type_predicate("object")] = Relation([(thing,) for thing in objects])
    try:
        matches = sorted(row for row in action.applicable(world, [()]) if row[: len(arguments)] == arguments)
        after = action.apply(world, matches[0]) if matches else world
    except GameError:  # It is past the engine's limits.
        return state
    facts = (name for name in after if name != type_predicate("object") and not name.startswith("not_"))
    return frozenset((name, row) for name in facts for row in after[name].rows)
