import collections
import dataclasses
import json
import random

import pytest

from comap_jax import envs
from comap_jax.api import trained
from comap_jax.data.episode import Text
from comap_jax.data.history import command
from comap_jax.data.prompts import Prompts
from comap_jax.envs.endings import Ending
from comap_jax.envs.mix.language import MixedLanguage
from comap_jax.envs.protocol import told
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.rollout.tasks import draw_tasks
from comap_jax.rollout.transcript import Transcript
from comap_jax.run.context import RolloutContext
from comap_jax.world_models.beliefs import Beliefs

PARTS = {"chores": {"name": "household", "weight": 3, "train_tasks": 50}, "sokoban": {"train_tasks": 400}}


class Peculiar(envs.Language):
    """It differs from the default wherever a language can."""

    def opening(self, text):
        return text.upper()

    def goal(self, opening):
        return opening[:4]

    def canonical(self, action):
        return action.strip()

    def outdated(self, action):
        return "old" * ("x" in action)

    def facts(self, known, text):
        return known | {text}

    def refuses(self, text):
        return text.endswith("3")

    def episode_score(self, rewards):
        return max(rewards)

    def solved(self, opening, known):
        return opening.startswith("SCALES") and len(known) > 2


class Scales(envs.Environment):
    language, step_limit = Peculiar(), 5

    def __init__(self, weight=1):
        self.weight = weight

    def tasks(self, split):
        return [f"{split}/{number}" for number in range(50)]

    def reset(self, task):
        self.rng = random.Random(task)
        return envs.Observation(f"Scales for {task}", ("Add", "add", "Take"))

    def step(self, action):
        text = self.rng.choice(["Nothing happens.", f"It shows {self.rng.randrange(5)}"])
        return envs.Observation(text, ("Add", "add", "Take"), self.weight * self.rng.uniform(-1, 1))


def played(env, task, seed, limit):
    """All that a run learns of an episode, from the game and from its language."""
    rng, seen, told, rewards = random.Random(seed), env.reset(task), [], []
    opening = env.language.opening(seen.text)
    language = env.language.for_opening(opening)
    beliefs = Beliefs.of(language, opening)
    while not seen.done and len(rewards) < (limit or env.step_limit):
        seen = env.step(action := rng.choice([*seen.admissible, " xYzzy "]))
        beliefs, rewards = beliefs.after(seen.text), [*rewards, seen.reward]
        told += seen.text, seen.admissible, Ending.of(seen), beliefs.known - {"Game: it"}, language.refuses(seen.text)
        told += language.canonical(action), language.outdated(action)
        told.append(language.judges_success and language.solved(opening, beliefs.known))
    return told, opening.removeprefix("Game: it\n"), language.goal(opening), language.episode_score(rewards)


@pytest.mark.parametrize("limit", [None, 3, 20])
@pytest.mark.parametrize("others", [{}, {"other": {"name": "household"}}], ids=["alone", "beside another"])
@pytest.mark.parametrize(
    ("name", "options"), [(f"{__name__}:Scales", {"weight": 3}), ("household", {"places": 4}), ("workshop", {})]
)
def test_a_game_in_a_mix_equals_that_game(name, options, others, limit):
    alone, mix = envs.make(name, **options), envs.make("mix", parts={"it": {"name": name, "options": options}} | others)
    for env in (alone, mix) if limit else ():
        env.limit_steps(limit)
    for seed, task in enumerate(alone.tasks("train")[:8]):
        assert played(mix, f"it/{task}", seed, limit) == played(alone, task, seed, limit)


def test_a_part_that_is_only_evaluated_does_not_take_the_expert_away():
    assert envs.make(
        "mix", parts={"household": {}, "scales": {"name": "examples.guessing:Guessing", "weight": 0}}
    ).has_expert


@pytest.mark.parametrize(("label", "name"), [("chores", "household"), ("sokoban", "sokoban")])
def test_a_part_plays_and_reads_as_it_does_alone_even_in_an_export(label, name):
    mix, alone = envs.make("mix", parts=PARTS), envs.make(name)
    language = trained._language(json.loads(json.dumps(trained.described(mix.language))))
    task = alone.tasks("test")[0]
    opening, mixed = alone.reset(task).text, mix.reset(f"{label}/{task}").text
    assert mixed == f"Game: {label}\n{opening}" and language.task_type(f"{label}/{task}") == label
    ours, theirs = Beliefs.of(language, mixed), Beliefs.of(alone.language, opening)
    for action in ("xyzzy", alone.expert()):
        seen = mix.step(action)
        assert seen == alone.step(action)
        ours, theirs = ours.after(seen.text), theirs.after(seen.text)
        assert ours.known == theirs.known | {f"Game: {label}"}
    assert (
        next(count for count in range(3, 99) if mix.step("xyzzy").done or count == mix.step_limit) == alone.step_limit
    )
    envs.check(mix)


def test_tasks_are_drawn_by_weight_and_never_from_the_development_split():
    bindings = ['Env.name = "mix"', f"Env.parts = {PARTS}", "Env.workers = 0", "Evaluation.dev_tasks = 40"]
    with RolloutContext(configuration.load(["smoke"], bindings)[0]) as context:
        drawn = draw_tasks(context.training_tasks(), 4000, "")
        assert collections.Counter(task.split("/")[0] for task in drawn)["chores"] == pytest.approx(3000, abs=60)
        assert set(drawn) == set(context.splits.tasks("train")) and not set(drawn) & set(context.splits.tasks("dev"))
        for count in (8, 40):
            assert sum(task.startswith("chores/") for task in context.splits.tasks("dev")[:count]) == count * 3 / 4


def test_a_policy_is_held_only_to_the_lists_of_parts_that_list_every_action(bench):
    partial = envs.Language()
    partial.lists_every_action = False
    language = MixedLanguage({"whole": envs.Language(), "partial": partial})
    prompts = Prompts(dataclasses.replace(bench.prompts.settings, listed_actions=True), bench.tokenizer, told(""))
    for label, listed in (("whole", ("> Action: go",)), ("partial", ())):
        (transcript := Transcript(prompts, language, "", f"Game: {label}\nHi")).offer(["> Action: go"])
        assert transcript.history.listed == listed
        assert command(transcript.history, Text("> Action: go", (1,))).text == (*listed, "go")[0]


def test_a_part_keeps_its_own_weighting(monkeypatch):
    mix = envs.make("mix", parts=PARTS)
    monkeypatch.setattr(type(envs.make("sokoban")), "weighted", lambda self, tasks: tasks[:1])
    assert len({task for task in mix.weighted(mix.tasks("train")) if task.startswith("sokoban/")}) == 1


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["household"], "Write Env.parts"),
        ({"household": {"weight": -1}}, "at least 0"),
        ({"household": {"weight": 0}}, "weight of 0"),
        ({"household": {"wieght": 2}}, "no option 'wieght'"),
        ({"scales": {"name": f"{__name__}:Scales", "weight": 2}}, 'under "options"'),
        ({"mine:Game": {}}, "plain word"),
    ],
)
def test_a_mistake_is_named(parts, message):
    with pytest.raises(UserError, match=message):
        envs.make("mix", parts=parts)
