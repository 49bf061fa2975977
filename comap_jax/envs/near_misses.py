"""Actions that a player might well try in a game, of which about half are valid. Workers import it, so no JAX."""

import collections
import functools
import random
import re
from collections.abc import Collection, Iterator, Sequence

from comap_jax.text import NUMBERED, verb_of

_NEARBY, _COUNTED = 3, 32


@functools.lru_cache(maxsize=2**14)
def _names(action: str) -> tuple[str, ...]:
    """Its words. One with its number, such as "mug 2", stays whole."""
    return tuple(re.findall(rf"{NUMBERED.pattern}|\S+", action))


def _renumbered(name: str) -> list[str]:
    word, _, number = name.partition(" ")
    return [f"{word} {n}" for n in range(max(1, int(number) - _NEARBY), int(number) + _NEARBY + 1)] if number else []


def renamings(actions: Sequence[str], opening: str, replies: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Each action with a name in it, and another that the episode has shown: first of the same kind, and then, if the
    action names one thing of the opening's, the others there. To be shown "shelf 3" is to be shown 2 and 1."""
    listed, shown = _counted_down(opening), _counted_down(" ".join([opening, *reversed(replies)]))
    named = [(action, NUMBERED.findall(action)) for action in actions]
    for action, names in named:
        yield from ((action, name, it) for name in names for it in shown if it.split()[0] == name.split()[0])
    for action, names in named:
        yield from ((action, names[0], it) for it in listed if len(names) == 1 and names[0] in listed)


def _counted_down(text: str) -> list[str]:
    names = ((word, int(number)) for word, number in map(str.split, NUMBERED.findall(text)))
    return list(dict.fromkeys(f"{word} {n}" for word, top in names for n in range(top, max(0, top - _COUNTED), -1)))


class NearMisses:
    """`plan` is the expert's actions in this game. It supplies those whose time has not yet come."""

    def __init__(self, plan: Sequence[str], seed: str) -> None:
        self._rng = random.Random(seed)
        #: Every command met so far in the episode, by its verb.
        self._known: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self._meet(plan)
        self._verbs = sorted(self._known)

    def draw(self, legal: Sequence[str], count: int) -> list[str]:
        """Each has one of the plan's verbs, drawn evenly: most legal actions are of one kind, such as walking."""
        rng, now, drawn = self._rng, self._by_verb(legal), []
        for _ in range(count if self._verbs else 0):
            if now and rng.random() < 0.65:
                action = rng.choice(rng.choice(now))
                drawn.append(self._misworded(action) if rng.random() < 0.35 else action)
            else:
                drawn.append(rng.choice(list(self._known[rng.choice(self._verbs)])))
        return drawn

    def pairs(self, legal: Sequence[str], count: int) -> list[str]:
        """For each verb that is legal now, `count` valid actions, each followed by its twin with one name changed.

        Most of `draw`'s invalid actions come at the wrong time, which a model can tell without reading a name.
        """
        valid = [self._rng.choice(own) for own in self._by_verb(legal) for _ in range(count)]
        return list(dict.fromkeys(it for action in valid for it in (action, self._twin(action, set(legal)))))

    def _twin(self, action: str, legal: Collection[str]) -> str:
        """An invalid one, whose new name has a nearby number, or has stood in that place in another command."""
        names, kinds = _names(action), []
        others = [other for other in map(_names, self._known[verb_of(action)]) if len(other) == len(names)]
        for at, name in enumerate(names):
            for choices in (_renumbered(name), sorted({other[at] for other in others})):
                twins = (" ".join([*names[:at], new, *names[at + 1 :]]) for new in choices)
                kinds.append([twin for twin in twins if twin not in legal])
        return self._rng.choice(self._rng.choice([kind for kind in kinds if kind] or [[action]]))

    def _by_verb(self, legal: Sequence[str]) -> list[list[str]]:
        """The legal actions that have one of the plan's verbs."""
        self._meet(legal)
        now = collections.defaultdict(list)
        for action in legal:
            now[verb_of(action)].append(action)
        return [now[verb] for verb in self._verbs if verb in now]

    def _meet(self, actions: Sequence[str]) -> None:
        for action in actions:
            self._known[verb_of(action)][action] = None

    def _misworded(self, action: str) -> str:
        """With one word changed to what another command with its verb has in that place."""
        words, others = action.split(), [other.split() for other in self._known[verb_of(action)]]
        changes = {(at, other[at]) for other in others for at in range(min(len(words), len(other)))}
        if not (changes := changes - set(enumerate(words))):
            return action
        at, word = self._rng.choice(sorted(changes))
        return " ".join([*words[:at], word, *words[at + 1 :]])
