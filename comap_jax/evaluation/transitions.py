"""The fixed transitions that every world model is scored on, whatever its seed, variant or round."""

import hashlib
from collections.abc import Sequence

from comap_jax.data.episode import Episode
from comap_jax.rollout import moves
from comap_jax.rollout.demonstrations import transcribe
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.scheduler import Slot

#: The split that keeps them.
TRANSITIONS = "transitions"
_MISTAKE_RATE = 0.3


async def play_without_a_model(slot: Slot, task: str, actor: Actor) -> Episode | None:
    """The expert plays and often slips, or else admissible actions are drawn. A game may offer neither."""
    played = await slot.call(moves.play_unaided, task, actor.max_steps, _MISTAKE_RATE)
    return transcribe(played, actor.prompts, actor.language) if played else None


def digest(episodes: Sequence[Episode]) -> str:
    """Scores can be compared only if this is the same."""
    texts = [(it.opening.text, [(step.action.text, step.observation.text) for step in it.steps]) for it in episodes]
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]
