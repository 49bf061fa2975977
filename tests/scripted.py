"""Models whose answers a test sets, playing real household games through the real scheduler."""

import dataclasses
import functools

from comap_jax.agents.policy import Decoding
from comap_jax.agents.react import React
from comap_jax.data.prompts import Prompting, Prompts
from comap_jax.envs.pool import Pool
from comap_jax.envs.protocol import told
from comap_jax.models.roles import POLICY, TEACHER, WORLD_MODEL
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.scheduler import Scheduler
from comap_jax.sampling.requests import Completion
from tests.bench import household

#: Its onion is in the shut pantry, and is to be put in the basket.
TASK = "train/deliver/0"
PROMPTING = Prompting(4096, 64, 256, note_tokens=768, policy_system="", world_system="")


@dataclasses.dataclass
class Script:
    """Stands in for a sampler. `answer(messages, request)` gives text, or text and each token's log-probability."""

    tokenizer: object
    answer: object
    waiting: list = dataclasses.field(default_factory=list)
    heard: list = dataclasses.field(default_factory=list)

    @property
    def load(self):
        return len(self.waiting)

    def submit(self, request):
        assert len(request.prompt) + request.max_tokens <= PROMPTING.sampling_length
        self.waiting.append(request)

    def advance(self):
        request = self.waiting.pop()
        self.heard.append(messages := self.tokenizer.decode(request.prompt).split("<|end|>")[:-1])
        answer = self.answer(messages, request)
        text, log_prob = answer if isinstance(answer, tuple) else (answer, -0.01)
        tokens = request.forced or (*self.tokenizer.encode(text), self.tokenizer.end_of_turn)
        return [(request.slot, Completion(tokens, (log_prob,) * len(tokens), 0.0))]


def truthful(messages, _):
    """A perfect world model of TASK. The mirror-image dialogue is the opening, then actions and replies."""
    env = household()
    env.reset(TASK)
    return [env.step(action).text for action in messages[1::2]][-1]


def in_turn(*answers):
    """Answers that come round again."""
    queue = list(answers)

    def answer(*_):
        queue.append(queue.pop(0))
        return queue[-1]

    return answer


class Stage:
    def __init__(self, bench, policy=None, world=truthful, prompting=PROMPTING, **terms):
        self.policy, self.world = (Script(bench.tokenizer, answer) for answer in (policy, world))
        self.teacher = Script(bench.tokenizer, None)
        prompts = Prompts(prompting, bench.tokenizer, told(""))
        actor = Actor(None, prompts, bench.env.language, Decoding(), max_steps=1, predict_actions=False)
        self.actor = dataclasses.replace(actor, **terms)

    def run(self, job, *arguments, **options):
        with Pool(household, 0) as pool:
            scheduler = Scheduler({POLICY: self.policy, WORLD_MODEL: self.world, TEACHER: self.teacher}, pool, 1)
            return scheduler.run([lambda slot: functools.partial(job, slot)(*arguments, **options)])[0]

    def play(self):
        return self.run(self.actor.play, TASK, "seed")

    def learn(self, *episodes):
        self.actor = dataclasses.replace(self.actor, memories=self.run(self.actor.learn, episodes, "seed"))
        return self.actor.memories


SOLUTION = ("go pantry", "open pantry", "take onion", "go basket", "put onion")


def played(bench, *actions, **options):
    """An episode of TASK with these actions, each of which was predicted."""
    terms = {"agent": React(), "max_steps": len(actions), "predict_actions": True}
    return Stage(bench, in_turn(*actions), **terms | options).play()
