"""Actions that a player might well try in a game, of which about half are valid. Workers import it, so no JAX."""

import collections
import random
from collections.abc import Sequence

from comap_jax.text import verb_of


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
        rng, now = self._rng, collections.defaultdict(list)
        self._meet(legal)
        for action in legal:
            now[verb_of(action)].append(action)
        possible, drawn = [verb for verb in self._verbs if verb in now], []
        for _ in range(count if self._verbs else 0):
            if possible and rng.random() < 0.65:
                action = rng.choice(now[rng.choice(possible)])
                drawn.append(self._misworded(action) if rng.random() < 0.35 else action)
            else:
                drawn.append(rng.choice(list(self._known[rng.choice(self._verbs)])))
        return drawn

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
