"""The things that an agent can ask of the policy."""

import dataclasses
import heapq
import itertools
import math
import random
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

import numpy as np
import scipy.special

from comap_jax.data.episode import ABSENT, Text
from comap_jax.data.history import History, command
from comap_jax.data.prompts import Prompt, Prompts, flatten
from comap_jax.models.tokenizer import Tokens
from comap_jax.sampling.requests import Completion
from comap_jax.settable import Scale, Within

TopP = Annotated[float, Within(1e-6, 1)]


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How the policy samples. Temperature 0 is greedy."""

    temperature: Scale = 1.0
    top_p: TopP = 1.0


@dataclasses.dataclass(frozen=True)
class Policy:
    """The policy at one decision. `seed` names that decision, so its samples do not depend on scheduling."""

    generate: Callable[..., Awaitable[Completion]]
    decoding: Decoding
    seed: str
    #: The note that each of its drafts was written with.
    notes: dict[Text, Tokens] = dataclasses.field(default_factory=dict, compare=False)

    async def draft(self, history: History, purpose: str = "draft") -> Text:
        """Drafts of one decision differ only if their purposes do."""
        if history.listed:
            return await self._choose(history, history.drafting(), purpose)
        return (await self._draft(history, **self._sampling(purpose)))[0]

    async def chance(self, history: History, action: str) -> float:
        """The probability of drafting a listed action."""
        ids, prompt = history.prompts.listed(action).ids, flatten(history.drafting())
        return math.exp(sum([(await self._next(history, prompt, ids[:at]))[ids[at]] for at in range(len(ids))]))

    async def likeliest(self, history: History, start: Tokens = ()) -> tuple[Text, list[tuple[Tokens, float]]]:
        """The greedy draft that begins with `start`, and the starts that branch off it later, each with its
        log-probability. Following those in turn lists the drafts from likely to unlikely, none of them twice."""
        draft, written = await self._draft(history, forced=start, alternatives=True)
        branches = [
            ((*written.tokens[:at], token), sum(written.log_probs[:at]) + log_prob)
            for at in range(len(start), len(written.alternatives))
            for token, log_prob in written.alternatives[at].items()
            if token != written.tokens[at]
        ]
        return draft, branches

    async def ranked(self, history: History, most: int) -> AsyncIterator[tuple[Text, Text]]:
        """Drafts from likely to unlikely, each with its action, and each action once. Many differ only in their
        thoughts, and those that branch off such a one are left out."""
        if chances := {action: await self.chance(history, action) for action in history.listed}:
            for listed in map(history.prompts.listed, heapq.nlargest(most, chances, chances.__getitem__)):
                yield listed, listed
            return
        met, starts = set[str](), list[tuple[float, Tokens]]([(0.0, ())])
        for _ in range(3 * most):
            if not starts or len(met) == most:
                return
            draft, others = await self.likeliest(history, heapq.heappop(starts)[1])
            if (action := command(history, draft)).text not in met:
                met.add(action.text)
                yield draft, action
                for start, log_prob in others:
                    heapq.heappush(starts, (-log_prob, start))

    async def consider(self, history: History, question: str, purpose: str, most: int | None = None) -> Text:
        """The answer to a question about the episode so far."""
        prompts = history.prompts
        return await self._write(prompts, history.noting(question).answering(), most or prompts.note_room, purpose)

    async def ask(self, prompts: Prompts, question: str) -> str:
        """The answer to a question on its own."""
        return (await self._write(prompts, prompts.asking(question), prompts.note_room, question)).text.strip()

    async def revise_probability(self, history: History, draft: Text, future: Text) -> float:
        """The refinement head's p."""
        return (await self.generate(prompt=flatten(history.reflecting(draft, future)), max_tokens=1)).p

    async def reflect(self, history: History, draft: Text, future: Text) -> tuple[Text, Text]:
        """The reflection's text, absent if it has no token budget, and the refined action."""
        settings, reflection = history.prompts.settings, ABSENT
        if settings.reflection_tokens:
            prompt = history.reflecting(draft, future)
            reflection = await self._write(history.prompts, prompt, settings.reflection_tokens, "reflection")
        prompt = history.refining(draft, future, reflection)
        if history.listed:
            return reflection, await self._choose(history, prompt, "refined")
        return reflection, await self._write(history.prompts, prompt, settings.refined_tokens, "refined")

    async def likelihood(self, history: History, action: Text) -> float:
        """The mean log-probability of drafting `action`, at temperature 1."""
        prompt, ids = history.acting(action)
        return statistics.fmean(
            (await self.generate(prompt=flatten(prompt), max_tokens=len(ids), forced=ids)).log_probs
        )

    async def _choose(self, history: History, prompt: Prompt, purpose: str) -> Text:
        """A listed action, a token at a time. The model is asked only where the actions part."""
        rng, flat, ids, log_probs = random.Random(f"{self.seed}/{purpose}"), flatten(prompt), Tokens(), list[float]()
        while options := await self._next(history, flat, ids):
            ranked = sorted(options, key=lambda token: -options[token])
            mass = list(itertools.accumulate(math.exp(options[token]) for token in ranked))
            kept = 1 + sum(total < self.decoding.top_p for total in mass[:-1]) if self.decoding.temperature else 1
            ids += tuple(rng.choices(ranked[:kept], cum_weights=mass[:kept]))
            log_probs.append(options[ids[-1]])
        action = next(action for action in history.listed if history.prompts.listed(action).ids == ids)
        return Text(action, ids, tuple(log_probs))

    async def _next(self, history: History, prompt: Tokens, start: Tokens) -> dict[int, float]:
        """The log-probability of each token with which a listed action goes on. A group shares these requests."""
        if len(allowed := history.allowed(start)) < 2:
            return dict.fromkeys(allowed, 0.0)
        (logits,) = (await self.generate(prompt=prompt + start, max_tokens=1, among=allowed)).alternatives
        scaled = np.array(list(logits.values())) / (self.decoding.temperature or 1)
        return dict(zip(logits, scipy.special.log_softmax(scaled).tolist(), strict=True))

    async def _draft(self, history: History, **how: Any) -> tuple[Text, Completion]:
        """A thought that runs out of tokens is closed, and the action is written after it."""
        prompts, prompt, thinking = history.prompts, flatten(history.drafting()), history.prompts.thinking
        budget, most, stops = thinking.budget, prompts.settings.draft_tokens, prompts.tokenizer.stops
        written = await self.generate(prompt=prompt, max_tokens=budget + most, stops=stops, **how)
        if thinking.ran_out(written.tokens):
            how |= {"forced": thinking.closer, "seed": f"{how.get('seed')}/action"}
            thought, most = written.tokens[:budget], len(thinking.closer) + most
            rest = await self.generate(prompt=prompt + thought, max_tokens=most, stops=stops, **how)
            written = Completion(thought + rest.tokens, written.log_probs[:budget] + rest.log_probs, written.p)
        draft = prompts.drafted(written.tokens, written.log_probs)
        if history.note:
            self.notes[draft] = history.note
        return draft, written

    async def _write(self, prompts: Prompts, prompt: Prompt, max_tokens: int, purpose: str) -> Text:
        stops, how = prompts.tokenizer.stops, self._sampling(purpose)
        completion = await self.generate(prompt=flatten(prompt), max_tokens=max_tokens, stops=stops, **how)
        return prompts.sampled(completion.tokens, completion.log_probs)

    def _sampling(self, purpose: str) -> dict[str, Any]:
        return {
            "temperature": self.decoding.temperature,
            "top_p": self.decoding.top_p,
            "seed": f"{self.seed}/{purpose}",
        }
