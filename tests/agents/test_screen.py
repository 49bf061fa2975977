"""Screening, with a policy that much prefers the red wire, in a game that refuses a wrong cut."""

import dataclasses
import functools
import math

import pytest

from comap_jax import envs
from comap_jax.agents.screen import Screen, still_holds
from comap_jax.data.history import History
from comap_jax.envs.alfworld.language import AlfworldLanguage
from comap_jax.envs.pool import Pool
from comap_jax.errors import UserError
from comap_jax.experiment import configuration
from comap_jax.objectives.policy import NO_OP, OwnAction
from comap_jax.objectives.term import Decision
from comap_jax.objectives.world import NEAR_MISSES
from comap_jax.rollout.scheduler import Scheduler
from comap_jax.run.context import RolloutContext
from comap_jax.sampling.requests import Completion
from comap_jax.world_models.beliefs import Beliefs
from tests.agents.test_planner import ACTOR, PROMPTS, TOKENIZER, Stubborn
from tests.scripted import SOLUTION, Script, Stage
from tests.wires import CUTS, Wires

REFUSAL = "Nothing happens."


class Forgiving(Wires):
    def step(self, action):
        if action == f"cut {self.left[0]}":
            return super().step(action)
        self.calls["step"] += 1
        return envs.Observation(REFUSAL, CUTS)


def play(agent, world=None, task="green blue"):
    game = Forgiving()
    samplers = {"policy": Stubborn(TOKENIZER, None), "world_model": Script(TOKENIZER, world)}
    with Pool(lambda: game, 0) as pool:
        job = functools.partial(dataclasses.replace(ACTOR, agent=agent).play, task=task, seed="")
        return Scheduler(samplers, pool, 1).run([job])[0], game.calls["step"]


def knowing(chance):
    """A world model that knows the game, and gives a refusal this chance."""

    def answer(messages, _):
        (game := Forgiving()).reset("green blue")
        text = [game.step(action) for action in messages[1::2]][-1].text
        return text, math.log(chance) / (len(TOKENIZER.encode(text)) + 1)

    return answer


def test_drafts_that_are_foreseen_to_be_refused_are_passed_over_with_no_real_step():
    episode, steps = play(Screen(), knowing(0.9))
    assert [(it.draft.text, it.action.text, it.revised) for it in episode.steps] == [
        ("cut red", "cut green", True),
        ("cut red", "cut blue", True),
    ]
    assert episode.success and steps == 2 and episode.steps[0].prediction.text == REFUSAL


def test_a_doubted_refusal_is_tried_but_never_twice_from_the_same_beliefs():
    episode, _ = play(Screen(), knowing(0.7))
    assert [it.action.text.split()[1] for it in episode.steps] == ["red", "blue", "green", "red", "blue"]


def test_collecting_counts_its_probes_and_teaches_the_accepted_drafts_and_every_verdict():
    episode, steps = play(Screen().collector)
    assert episode.success and episode.real_steps == steps > 2
    decisions = [Decision(*pair, won=True) for pair in History.along(PROMPTS, episode)]
    taught = [TOKENIZER.decode(it.tokens[:-1]) for decision in decisions for it in OwnAction().examples(decision)]
    assert taught == ["cut green", "cut blue"] and all(step.overruled for step in episode.steps)
    refusal = PROMPTS.observation(REFUSAL).ids[0]
    verdicts = {TOKENIZER.decode(ids[:-1]): first == refusal for ids, first in episode.steps[0].extra(NEAR_MISSES)}
    assert verdicts == {"cut red": True, "cut blue": True, "cut green": False}


def test_a_game_with_no_snapshots_is_refused():
    class Bare(Wires):
        snapshot = envs.Environment.snapshot

    with pytest.raises(UserError, match="screening needs snapshots"):
        RolloutContext(configuration.load(["smoke", "screening"], [])[0], Bare)


@pytest.mark.parametrize("binding", ["Prompting.grids = True", 'Prompting.target = "delta"'])
def test_predictions_that_cannot_state_a_refusal_are_refused(binding):
    with pytest.raises(UserError, match=r"Screening reads a refusal.*Prompting\.grids"):
        configuration.load(["smoke", "screening"], [binding])


class Ranked(Script):
    """A policy whose `answer(past actions)` lists its drafts from likely to unlikely."""

    def advance(self):
        request, tokenizer = self.waiting.pop(), self.tokenizer
        past = tokenizer.decode(request.prompt).split("<|end|>")[1:-1:2]
        ranked = [(*tokenizer.encode(it), tokenizer.end_of_turn) for it in self.answer(past)]
        tokens = next(it for it in ranked if it[: len(request.forced)] == request.forced)
        choices = [
            {it[at]: -float(rank) for rank, it in reversed(list(enumerate(ranked))) if it[:at] == tokens[:at]}
            for at in range(len(tokens))
        ]
        return [(request.slot, Completion(tokens, (0.0,) * len(tokens), 0.0, tuple(choices)))]


def screened(bench, agent, drafts, steps):
    stage = Stage(bench, agent=agent, max_steps=steps)
    stage.policy = Ranked(bench.tokenizer, lambda past: drafts[past[-1] if past else ""])
    return stage.play()


@pytest.mark.parametrize("agent", [Screen(), Screen().collector], ids=["foreseen", "probed"])
def test_a_return_is_passed_over_unless_it_opens_the_way_for_something_new(bench, agent):
    drafts = {
        "": ["go pantry"],
        "go pantry": ["go basket", "open pantry"],
        "go basket": ["put onion", "go pantry", "go sink"],
        "open pantry": ["take onion"],
        "take onion": ["go basket"],
    }
    episode = screened(bench, agent, drafts, 7)
    assert episode.success and tuple(it.action.text for it in episode.steps) == ("go pantry", "go basket", *SOLUTION)


@pytest.mark.parametrize(
    ("wanted", "then"), [("take onion", ["go pantry", "take onion"]), ("take moon", ["go sink", "go pantry"])]
)
def test_a_refused_draft_is_made_possible_by_an_earlier_action_if_one_would_do_it(bench, wanted, then):
    drafts = {
        "": ["go pantry"],
        "go pantry": ["open pantry", "take onion"],
        "open pantry": ["go basket"],
        "go basket": [wanted, "go sink"],
        "go sink": ["go pantry"],
    }
    assert [it.action.text for it in screened(bench, Screen(), drafts, 5).steps[3:]] == then


def test_a_reply_is_recalled_only_while_nothing_that_it_tells_of_has_changed():
    shut, desk = "You arrive at safe 1. The safe 1 is closed.", "You arrive at desk 1. On the desk 1, you see a mug 1."
    before = Beliefs.of(AlfworldLanguage("move {} to {}"), "", [("go to desk 1", desk), ("go to safe 1", shut)])
    opened = before.after("You open the safe 1. The safe 1 is open. In it, you see nothing.").after(desk)
    taken = opened.after("You pick up the mug 1 from the desk 1.").after(shut)
    assert still_holds(desk, before) and still_holds(shut, before.after(desk))
    assert not still_holds(shut, opened) and not still_holds(desk, taken)


def test_a_step_that_leads_nowhere_is_played_for_want_of_another_but_not_imitated(bench):
    drafts = {"": ["go basket"], "go basket": ["put onion", "go pantry"], "go pantry": ["put onion", "go basket"]}
    steps = screened(bench, Screen().collector, drafts, 3).steps
    assert [(it.action.text, bool(it.extra(NO_OP))) for it in steps] == [
        ("go basket", False),
        ("go pantry", False),
        ("go basket", True),
    ]


@pytest.mark.parametrize("right", ["open locker 3", "open crate 1"])
def test_when_no_draft_leads_on_the_other_names_that_were_shown_are_tried(right):
    class Lockers(Wires):
        def reset(self, task):
            return dataclasses.replace(super().reset(task), text="You see crate 1, locker 9..1.")

        def step(self, action):
            won = action == right
            return envs.Observation("A key." if won else REFUSAL, reward=float(won), done=won, success=won)

    samplers = {"policy": Ranked(TOKENIZER, lambda _: ["open locker 1"])}
    actor = dataclasses.replace(ACTOR, agent=Screen().collector)
    with Pool(Lockers, 0) as pool:
        (episode,) = Scheduler(samplers, pool, 1).run([functools.partial(actor.play, task="red", seed="")])
    assert episode.success and [it.draft.text for it in episode.steps] == [right]


def test_collecting_passes_over_a_fatal_draft_and_never_steps_a_finished_game():
    class Strict(Wires):
        over = False

        def step(self, action):
            assert not self.over
            seen = super().step(action)
            self.over = seen.done
            return seen

        def restore(self, saved):
            self.left, self.over = saved, False

    job = functools.partial(dataclasses.replace(ACTOR, agent=Screen().collector).play, task="green blue", seed="")
    with Pool(Strict, 0) as pool:
        assert Scheduler({"policy": Stubborn(TOKENIZER, None)}, pool, 1).run([job])[0].success
