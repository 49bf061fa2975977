"""A step's episodes, and those that it replays, as examples to train on."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from comap_jax.data.episode import Episode
from comap_jax.data.packing import Examples
from comap_jax.data.prompts import Prompts
from comap_jax.data.shards import Trajectories
from comap_jax.experiment.plan import RunStep
from comap_jax.models.roles import ROLES, WORLD_MODEL
from comap_jax.objectives.advantages import decisions, estimate, weight_of_each

#: A split, a shard's index, and the count of the split's shards.
_Shard = tuple[str, int, int]


class _Scored(NamedTuple):
    episode: Episode
    advantages: Sequence[float]
    #: Whose terms read it.
    roles: Sequence[str] = ROLES


class Dataset:
    """It holds a shard in memory at a time, and goes in an order that its seed fixes."""

    def __init__(
        self, step: RunStep, store: Trajectories, shards: int, prompts: Prompts, seed: str, batch_decisions: int
    ) -> None:
        """Each step of the split has that many `shards`."""
        self.step, self._store, self._prompts, self._seed = step, store, prompts, seed
        self._batch_decisions, first = batch_decisions, step.index * shards
        self._own = [(step.split, index, step.of * shards) for index in range(first, first + shards)]
        replayed = step.replay + step.world_replay + step.imagined_replay
        self.total = step.epochs * (sum(store.count(store.path(*shard)) for shard in self._own) + replayed)
        self.episodes = self.decisions = 0

    def __iter__(self) -> Iterator[list[Examples]]:
        """An episode's decisions at a time or, if episodes begin with a system prompt, enough to fill a batch."""
        least, waiting = self._batch_decisions if self._prompts.phrase["policy_system"] else 0, list[Examples]()
        for examples in self._episodes():
            if least and waiting and len(waiting + examples) > least:
                yield waiting
                waiting = []
            if least:
                waiting += examples
            else:
                yield examples
        yield waiting

    def _episodes(self) -> Iterator[list[Examples]]:
        step, rng, weight = self.step, random.Random(self._seed), 1.0
        if any(term.is_a_sum for term in step.objective.in_force):
            scored = (it[:2] for shard in self._own for it in self._scored(shard))
            weight = weight_of_each(scored, step.advantages, self._batch_decisions)
        replays = [self._replay(pool, rng) for pool in step.replay_from]
        replayed = (
            (step.replay, ROLES, itertools.chain.from_iterable(zip(*replays, strict=False))),
            (step.world_replay, (WORLD_MODEL,), self._replay(step.earlier, rng, own=True)),
            (step.imagined_replay, ROLES, self._replay(step.earlier, rng, own=True, imagined=True)),
        )
        for _ in range(step.epochs):
            for index, shard in enumerate(rng.sample(self._own, len(self._own))):
                # A group stays together, so that its advantages cancel within a batch where its episodes agree.
                groups = [list(own) for _, own in itertools.groupby(self._scored(shard), lambda it: it.episode.group)]
                for count, readers, source in replayed:
                    share = itertools.islice(source, len(range(index, count, len(self._own))))
                    groups += ([_Scored(episode, [0.0] * len(episode.steps), readers)] for episode in share)
                rng.shuffle(groups)
                for episode, step_advantages, roles in itertools.chain.from_iterable(groups):
                    self.episodes, self.decisions = self.episodes + 1, self.decisions + len(episode.steps)
                    made = decisions(episode, step_advantages, self._prompts, step.advantages, rng, weight)
                    yield [step.objective.examples(decision, roles) for decision in made]

    def _scored(self, shard: _Shard) -> Iterator[_Scored]:
        episodes = self._store.read(self._store.path(*shard))
        return map(_Scored, episodes, estimate(episodes, self.step.advantages))

    def _replay(
        self, pool: Sequence[str], rng: random.Random, own: bool = False, imagined: bool = False
    ) -> Iterator[Episode]:
        """The real episodes or the imagined wins of these splits, and with `own` of this step's split so far. They
        come without end, unless there are none. A fork's parent may have had no warm-up."""
        counts = {split: len(self._store.splits().get(split, ())) for split in pool}
        shards = [(split, index, count) for split, count in counts.items() for index in range(count)]
        split, last, count = self._own[-1]
        shards += ((split, index, count) for index in range(last + 1 if own else 0))
        found = True
        while found:
            found = False
            for shard in rng.sample(shards, len(shards)):
                stored = self._store.read(self._store.path(*shard))
                episodes = [it for it in stored if it.imagined == imagined and (it.success or not imagined)]
                found |= bool(episodes)
                yield from rng.sample(episodes, len(episodes))
