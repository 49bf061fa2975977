"""A small real set-up that many tests share: household games, their tokenizer, and a random model."""

import dataclasses
import functools
import random

import jax
import numpy as np

from comap_jax import envs
from comap_jax.agents.comap import Comap
from comap_jax.agents.policy import Decoding
from comap_jax.data.packing import Packing, pack
from comap_jax.data.prompts import Prompting, Prompts
from comap_jax.envs.pool import Pool
from comap_jax.envs.protocol import told
from comap_jax.models.config import Architecture
from comap_jax.models.qwen3 import Qwen3, initial_variables
from comap_jax.models.roles import ROLES
from comap_jax.models.vocabulary import train_tokenizer
from comap_jax.objectives import advantages, policy, world
from comap_jax.objectives.objective import Objective
from comap_jax.rollout import moves
from comap_jax.rollout.demonstrations import transcribe
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.labeler import Labeling, Supervision
from comap_jax.rollout.scheduler import Scheduler
from comap_jax.sampling.sampler import Batching, Sampler
from tests.parts import made

PROMPTING = made(
    Prompting,
    context_length=192,
    draft_tokens=3,
    prediction_tokens=6,
    refined_tokens=3,
    policy_system="Play.",
    world_system="Simulate.",
    before_future="Foresee",
    ask_refined=" Revise",
    before_hint=" Hint",
    after_hint=".",
    ask_ending="",
)
BATCHING = Batching(slots=4, lanes=3, prefill_length=8, prefill_lanes=4)
EVERY_TERM = (
    policy.ExpertAction(),
    made(policy.RefinedAction, revisions_only=False),
    policy.RefinedDraft(),
    policy.Revise(0.3),
    policy.PolicyGradient(),
    policy.FeedbackDistillation(),
    policy.ReferencePenalty(0.2),
    world.NextState(),
    made(world.HintedNextState, 0.1, share=0.5),
    world.SelfDistillation(),
)
# Shaped as Qwen3's: only the turn being generated gets an empty think block.
THINKING_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def household():
    return envs.make("household", train_tasks=60, test_tasks=12)


def randomised(tree, seed, scale=0.1):
    """Noise on every weight, so that none keeps an initial value that would hide a mistake."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.asarray(x + scale * rng.standard_normal(x.shape), np.float32), tree)


def assert_trees_close(actual, expected, tolerance):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance, err_msg=jax.tree_util.keystr(path))


class Bench:
    def __init__(self):
        self.env = household()
        self.tasks = self.env.tasks("train")
        self.demonstrations = [moves.demonstrate(self.env, task, 8, 0.2, task) for task in self.tasks]
        texts = [text for d in self.demonstrations for turn in d.turns for text in (d.opening, *turn[1:3])]
        self.tokenizer = train_tokenizer([*texts, *PROMPTING.phrases("").values()])
        self.prompts = Prompts(PROMPTING, self.tokenizer, told(""))
        shape = Architecture(2, 32, 64, 4, 2, 8, vocabulary=512, rope_theta=1e4)
        self.model = Qwen3(shape, token_count=self.tokenizer.size)
        initial = jax.jit(functools.partial(initial_variables, self.model))(jax.random.key(0))
        self.weights = {role: randomised(initial, seed) for seed, role in enumerate(ROLES)}
        self.teachers = {term.name: randomised(initial, 9) for _, term in Objective(EVERY_TERM).teachers}

    def supervision(self, **changes):
        supervision = Supervision(
            made(Labeling, exploration=1.0), snapshots=True, expert=False, rewards=True, max_steps=8
        )
        return dataclasses.replace(supervision, **changes)

    def play(self, tasks, make_env=household, batching=BATCHING, workers=0, **changes):
        actor = Actor(Comap(tau_q=0.0), self.prompts, self.env.language, Decoding(0.7, 0.9), max_steps=3)
        actor = dataclasses.replace(actor, **changes)
        jobs = [functools.partial(actor.play, task=task, seed=str(i)) for i, task in enumerate(tasks)]
        return self.run(jobs, make_env, batching, workers)

    def run(self, jobs, make_env=household, batching=BATCHING, workers=0):
        samplers = {role: Sampler(self.model, self.weights[role], batching, 192) for role in ROLES}
        with Pool(make_env, workers) as pool:
            return Scheduler(samplers, pool, batching.slots).run(jobs)

    @functools.cached_property
    def episodes(self):
        """Episodes that give every term something to score. One of a group is made to win."""
        won, lost = self.play(self.tasks[:1] * 2, supervision=self.supervision())
        last = dataclasses.replace(won.steps[-1], reward=1.0)
        won = dataclasses.replace(won, steps=(*won.steps[:-1], last), success=True)
        labelled = self.play(self.tasks[1:2], supervision=self.supervision(expert=True))
        return [won, lost, *labelled, transcribe(self.demonstrations[2], self.prompts, self.env.language)]

    def examples(self, objective, episodes=None, rules=advantages.Advantages()):  # noqa: B008
        episodes, rng = episodes or self.episodes, random.Random(0)
        return [
            [objective.examples(d) for d in advantages.decisions(episode, own, self.prompts, rules, rng)]
            for episode, own in zip(episodes, advantages.estimate(episodes, rules), strict=True)
        ]

    def batch(self, objective=Objective(EVERY_TERM), devices=1, examples=None, **changes):  # noqa: B008
        packing = dataclasses.replace(Packing(192, batch_decisions=1000, max_rows=8), **changes)
        (batch,) = pack(examples or self.examples(objective), objective.layout, packing, devices)
        return batch
