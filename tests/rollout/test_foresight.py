"""Sampling among a game's listed actions, training on the same distribution, and what foresight teaches."""

import collections
import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
import scipy.special

from comap_jax import envs
from comap_jax.agents.policy import Decoding
from comap_jax.agents.react import React
from comap_jax.data.episode import Step
from comap_jax.data.history import History
from comap_jax.data.packing import Packing, pack
from comap_jax.data.prompts import Prompts, flatten
from comap_jax.envs.endings import Ending
from comap_jax.envs.protocol import told
from comap_jax.errors import UserError
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.policy import CHANCES, FAVOURED, PolicyGradient, RefinedDraft
from comap_jax.objectives.term import Decision
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.foresight import Option, Outlooks
from comap_jax.rollout.groups import Groups
from comap_jax.rollout.labeler import Labeling
from comap_jax.rollout.scheduler import Slot
from comap_jax.rollout.transcript import Transcript
from comap_jax.training.step import TrainState, gradients_of
from tests.bench import PROMPTING
from tests.parts import made
from tests.wires import Wires

ACTIONS = ("go sink", "go shelf", "go", "look", "take mug now")


class Listing(envs.Environment):
    def tasks(self, split):
        return ["task"]

    def reset(self, task):
        return envs.Observation("You see sink.", ACTIONS)

    def step(self, action):
        return envs.Observation("At sink.", ACTIONS[:3])


class Hidden(envs.Environment):
    """One of three doors wins. Looking says which, and "wait" is refused."""

    actions = ("look", "wait", "open 0", "open 1", "open 2")

    def tasks(self, split):
        return list("012")

    def reset(self, task):
        self.door = task
        return envs.Observation("Doors.", self.actions)

    def step(self, action):
        if action.startswith("open"):
            won = action.endswith(self.door)
            return envs.Observation("Over.", reward=float(won), done=True, success=won)
        return envs.Observation(self.door if action == "look" else "Nothing happens.", self.actions)

    def snapshot(self):
        return None

    def restore(self, saved):
        pass


@pytest.fixture(scope="module")
def prompts(bench):
    return Prompts(dataclasses.replace(PROMPTING, draft_tokens=12, listed_actions=True), bench.tokenizer, told(""))


def played(bench, prompts, game, tasks, temperature=1.0, **changes):
    actor = Actor(React(), prompts, envs.Language(), Decoding(temperature), 2, predict_actions=False)
    actor = dataclasses.replace(actor, **changes)
    return bench.run([functools.partial(actor.play, task=it, seed=f"{n}{it}") for n, it in enumerate(tasks)], game)


def chances(bench, history, temperature):
    """Each listed action's, from whole forward passes with the logits masked in NumPy."""
    spelt, prompt, found = (
        {it: history.prompts.action(it).ids for it in history.listed},
        flatten(history.drafting()),
        {},
    )
    for action, ids in spelt.items():
        logits = bench.model.apply(bench.weights["policy"], np.array([prompt + ids]), method="logits")[0]
        found[action] = 1.0
        for at, token in enumerate(ids):
            allowed = sorted({other[at] for other in spelt.values() if other[:at] == ids[:at]})
            scaled = np.asarray(logits[len(prompt) - 1 + at])[allowed] / temperature
            found[action] *= float(scipy.special.softmax(scaled)[allowed.index(token)])
    return found


def test_drafts_follow_the_models_distribution_held_to_the_list(bench, prompts):
    episodes = played(bench, prompts, Listing, ["task"] * 600, 2.0, max_steps=1)
    ((history, _),) = History.along(prompts, episodes[0])
    expected, drafts = chances(bench, history, 2.0), [episode.steps[0].draft for episode in episodes]
    assert sum(expected.values()) == pytest.approx(1) and json.loads(episodes[0].steps[0].listed) == list(ACTIONS)
    for draft in drafts:
        assert np.exp(sum(draft.log_probs)) == pytest.approx(expected[draft.text], rel=1e-3)
    counts = collections.Counter(draft.text for draft in drafts)
    assert {action: counts[action] / 600 for action in ACTIONS} == pytest.approx(expected, abs=0.06)


def test_listed_drafts_are_ranked_by_that_distribution(bench, prompts, monkeypatch):
    async def decide(self, turn):
        ranked.extend([action.text async for _, action in turn.policy.ranked(turn.history, len(ACTIONS) - 1)])
        return await drafting(self, turn)

    ranked, drafting = [], React.decide
    monkeypatch.setattr(React, "decide", decide)
    ((history, _),) = History.along(prompts, played(bench, prompts, Listing, ["task"], 2.0, max_steps=1)[0])
    expected = chances(bench, history, 2.0)
    assert ranked == sorted(expected, key=expected.get, reverse=True)[:-1]


@pytest.mark.parametrize("sequence_ratio", [False, True])
def test_the_trainer_scores_the_distribution_that_was_sampled(bench, prompts, sequence_ratio):
    objective, episodes = (
        Objective((PolicyGradient(sequence_ratio=sequence_ratio),)),
        played(bench, prompts, Listing, "abcdef", 2.0),
    )
    free = played(bench, bench.prompts, Listing, "g", 2.0)
    examples = [
        [objective.examples(Decision(*pair, 2.0, advantage=1.0)) for pair in History.along(own, episode)]
        for own, some in ((prompts, episodes), (bench.prompts, free))
        for episode in some
    ]
    (batch,) = pack(examples, objective.layout, Packing(192, 1000))
    state = TrainState(bench.weights, {}, {})
    _, metrics = jax.jit(functools.partial(gradients_of, bench.model, objective))(state, {}, batch, jax.random.key(0))
    assert metrics["ratio/policy_gradient"] == pytest.approx(1, abs=1e-4)
    assert metrics["kl/policy_gradient"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_the_draft_learns_the_choice_among_the_listed_and_lightly_the_spelling(bench, prompts, temperature):
    (episode,) = played(bench, prompts, Listing, "a", temperature, max_steps=1)
    ((history, step),), objective = History.along(prompts, episode), Objective((RefinedDraft(1.0),))
    step = step.with_extra(FAVOURED, [["look", 0.25], ["go shelf", 0.75]])
    (batch,) = pack([[objective.examples(Decision(history, step, temperature))]], objective.layout, Packing(192, 1000))
    state = TrainState(bench.weights, {}, {})
    _, metrics = jax.jit(functools.partial(gradients_of, bench.model, objective))(state, {}, batch, jax.random.key(0))

    listed, ids = chances(bench, history, temperature), prompts.listed("go shelf").ids
    logits = bench.model.apply(bench.weights["policy"], np.array([flatten(history.drafting()) + ids]), method="logits")
    unaided = scipy.special.log_softmax(logits[0, -len(ids) - 1 : -1], -1)[range(len(ids)), ids].sum()
    expected = 0.25 * np.log(listed["look"]) + 0.75 * (np.log(listed["go shelf"]) + 0.1 * unaided)
    assert metrics["loss"] == pytest.approx(-expected, rel=1e-4)


def test_shares_that_an_older_policy_weighted_are_learnt_as_the_steps_own_policy_would_weight_them(bench, prompts):
    (episode,) = played(bench, prompts, Listing, "a", 4.0)
    objective, even, examples, expected = Objective((RefinedDraft(1.0),)), 0.05, [], []
    then, worths = {"look": 0.7, "go shelf": 0.1, "go": 0.2}, {"look": 1.0, "go shelf": 0.1, "go": 0.5}

    def learnt(history, step, chance, stake):
        weights = {it: (chance[it] + even) * worths[it] for it in worths if it in history.listed}
        step = step.with_extra(FAVOURED, [[it, stake * own / sum(weights.values())] for it, own in weights.items()])
        own = objective.examples(Decision(history, step.with_extra(CHANCES, (even, chance)), 4.0))
        return [(name, example) for name, example in own if example.allowed]

    for (history, step), stake in zip(History.along(prompts, episode), (1.0, 0.3), strict=True):
        examples.append(learnt(history, step, then, stake))
        expected.append(learnt(history, step, chances(bench, history, 4.0), stake))

    def loss(examples, behaviour):
        (batch,) = pack([examples], objective.layout, Packing(192, 1000))
        state = TrainState(bench.weights, {}, {}, behaviour)
        compute = jax.jit(functools.partial(gradients_of, bench.model, objective))
        return float(compute(state, {}, batch, jax.random.key(0))[1]["loss"])

    assert loss(examples, bench.weights) == pytest.approx(loss(expected, {}), rel=1e-4)
    assert loss(examples, {}) != pytest.approx(loss(expected, {}), rel=1e-2)


def test_a_listed_action_that_would_be_cut_is_refused(bench):
    short = Prompts(dataclasses.replace(PROMPTING, listed_actions=True), bench.tokenizer, told(""))
    with pytest.raises(UserError, match=r"lists the action.*Prompting\.draft_tokens"):
        short.listed("go" + " north" * 16)


def labelled(bench, prompts, game, task, size=4, snapshots=True, **labeling):
    outlooks = Outlooks(envs.Language(), 2)
    supervision = bench.supervision(settings=made(Labeling, **labeling), outlooks=outlooks, snapshots=snapshots)
    return outlooks.labelled(played(bench, prompts, game, [task] * size, supervision=supervision), prompts, task)


def test_foresight_teaches_the_action_that_survives_and_a_group_probes_a_state_once(bench, prompts):
    calls = collections.Counter()
    episodes = labelled(bench, prompts, functools.partial(Wires, calls=calls), "red blue")
    firsts = [episode.steps[0] for episode in episodes]
    assert [step.extra(FAVOURED) for step in firsts] == [[["cut red", pytest.approx(0.82)]], None, None, None]
    assert {step.target.text for step in firsts} == {"cut red"}
    assert [step.revise_label for step in firsts] == [step.draft.text != "cut red" for step in firsts]
    states, steps = max(len(it.steps) for it in episodes), sum(len(it.steps) for it in episodes)
    assert calls["step"] == sum(episode.real_steps for episode in episodes) == steps + 2 * states


class Corridor(envs.Environment):
    """It has no snapshots. Any first move leads on, and then "right" wins. Its `drifting` text is never the same."""

    def __init__(self, played, drifting=None):
        self.played, self.drifting = played, drifting

    def tasks(self, split):
        return ["task"]

    def reset(self, task):
        self.played.append([])
        return self.seen()

    def step(self, action):
        self.played[-1].append(action)
        if len(self.played[-1]) < 2:
            return self.seen()
        return envs.Observation("Over.", reward=float(action == "right"), done=True, success=action == "right")

    def seen(self):
        drift = len(self.played) * (self.drifting == len(self.played[-1]))
        return envs.Observation(f"Doors {drift}.", ("left", "on", "right"))


def test_without_snapshots_each_action_is_tried_in_a_replay_once_the_episode_is_over(bench, prompts):
    played = []
    (episode,) = labelled(bench, prompts, functools.partial(Corridor, played), "task", 1, snapshots=False)
    first, second = (step.action.text for step in episode.steps)
    ways = {"left", "on", "right"}
    assert played[0] == [first, second] and episode.real_steps == sum(map(len, played))
    assert sorted(played[1:]) == sorted([[way] for way in ways - {first}] + [[first, way] for way in ways - {second}])
    assert episode.steps[1].extra(FAVOURED) == [["right", 1.0]]


@pytest.mark.parametrize(("drifting", "replays"), [(0, [0]), (1, [1, 1, 1])])
def test_a_replay_that_goes_otherwise_is_the_last_and_the_world_model_is_asked(
    bench, prompts, monkeypatch, drifting, replays
):
    async def won(self, slot, history, action):
        asked.append(len(history.past))
        return envs.Observation("Over.", done=True, success=True)

    monkeypatch.setattr(Actor, "outlook", won)
    played, asked = [], []
    (episode,) = labelled(bench, prompts, functools.partial(Corridor, played, drifting), "task", 1, snapshots=False)
    assert list(map(len, played)) == [2, *replays] and episode.real_steps == 2 + sum(replays)
    assert asked == [0, 0, 1, 1][2 * drifting :]


def test_only_an_episodes_first_states_are_replayed(bench, prompts):
    played = []
    labelled(bench, prompts, functools.partial(Corridor, played), "task", 1, snapshots=False, replayed_states=1)
    assert list(map(len, played)) == [2, 1, 1]


@pytest.mark.parametrize("snapshots", [True, False])
def test_a_budget_of_real_steps_is_kept_though_each_episode_of_a_group_probes_its_own_states(bench, prompts, snapshots):
    class Endless(Hidden):
        def step(self, action):
            return envs.Observation("Doors.", self.actions)

    supervision, budget = bench.supervision(snapshots=snapshots), 400 if snapshots else 1200
    actor = Actor(React(), prompts, envs.Language(), Decoding(50.0), 6, supervision, predict_actions=False)
    groups = Groups(actor, 2, "", True, True, 1, (), lambda **_: None)
    episodes = groups.within(budget, 6, enumerate("012" * 9), lambda jobs: bench.run(jobs, Endless))
    assert sum(episode.real_steps for episode in episodes) == pytest.approx(budget, rel=0.075)


def test_a_decision_waits_for_the_game_once_however_many_actions_it_probes(bench, prompts, monkeypatch):
    async def counted(self, function, *args, steps=1):
        waits.append(steps)
        return await call(self, function, *args, steps=steps)

    waits, call = [], Slot.call
    monkeypatch.setattr(Slot, "call", counted)
    (episode,) = labelled(bench, prompts, Hidden, "0", 1)
    assert waits[1:] == [len(Hidden.actions)] * len(episode.steps)  # The first is the reset.
    assert episode.real_steps == sum(waits[1:])


def test_with_no_probes_the_world_model_is_asked_and_the_game_is_not(bench, prompts):
    calls = collections.Counter()
    episodes = labelled(bench, prompts, functools.partial(Wires, calls=calls), "red blue", 1, probes=0)
    assert calls["step"] == len(episodes[0].steps) and episodes[0].steps[0].extra(FAVOURED)


def test_after_a_real_loss_it_teaches_the_other_actions_though_the_world_model_expects_them_to_lose(
    bench, prompts, monkeypatch
):
    async def lost(*_):
        return envs.Observation("Over.", done=True)

    class Doomed(Listing):
        def step(self, action):
            return envs.Observation("Over.", done=True)

    monkeypatch.setattr(Actor, "outlook", lost)
    ((step,),) = (it.steps for it in labelled(bench, prompts, Doomed, "task", 1, probes=0))
    assert step.extra(FAVOURED) and step.action.text not in dict(step.extra(FAVOURED))
    assert (step.revise_label, bool(step.target)) == (1, False)


def test_where_the_facts_are_hidden_it_teaches_looking_and_not_the_lucky_guess(bench, prompts, monkeypatch):
    async def evenly(self, history, action):
        return 1 / 5

    monkeypatch.setattr("comap_jax.agents.policy.Policy.chance", evenly)
    taught = collections.Counter()
    for door in "012":
        taught.update(dict(labelled(bench, prompts, Hidden, door, 1)[0].steps[0].extra(FAVOURED)))
    assert taught["look"] > max(taught[f"open {door}"] for door in "012") > taught["wait"]


def taught_first(prompts, states, seed):
    """What the opening teaches. `states` gives each state's options by the turns that reach it."""
    outlooks, transcript = Outlooks(envs.Language(), 9), Transcript(prompts, envs.Language(), "task", "Here.")
    for past, options in states.items():
        outlooks.add(dataclasses.replace(transcript.history, past=past), options)
    action, option = next(iter(states[()].items()))
    draft = dataclasses.replace(prompts.listed(action), log_probs=(np.log(option.chance),))
    transcript.record(Step(draft, draft, listed=json.dumps(list(states[()]))), option.reply, option.ending)
    (episode,) = outlooks.labelled([transcript.episode(True)], prompts, str(seed))
    return episode.steps[0]


def mean_share(prompts, states, action):
    taught = [dict(taught_first(prompts, states, seed).extra(FAVOURED)) for seed in range(200)]
    return np.mean([own.get(action, 0) / sum(own.values()) for own in taught])


WON, LOST = Ending(1.0, True, True), Ending(0.0, True, False)


@pytest.mark.parametrize(("refusing", "share"), [(1, 0.5), (3, 0.775 / 0.875)])
def test_an_action_that_most_states_refuse_is_favoured_where_it_is_accepted(prompts, refusing, share):
    """Refused in three states of four, it is worth 0.775 against 0.1."""
    states = {
        (("look", f"View {index}."),) * bool(index): {
            "go": Option(0.5, "There.", Ending()),
            "take": Option(0.5, "Nothing happens." if 0 < index <= refusing else "Done.", Ending()),
        }
        for index in range(4)
    }
    assert mean_share(prompts, states, "take") == pytest.approx(share, abs=0.02)


def test_a_win_that_was_found_stands_out_from_the_actions_of_which_nothing_is_known(prompts):
    first = {"go": Option(0.2, "There.", Ending()), "look": Option(0.8, "A view.", Ending())}
    states = {(): first, (("go", "There."),): {"take": Option(1.0, "Won.", WON)}}
    assert mean_share(prompts, states, "go") == pytest.approx(0.2 * 0.82 / (0.2 * 0.82 + 0.8 * 0.1), abs=0.02)


@pytest.mark.parametrize(
    ("played", "other", "worths"),
    [(0, 1, (0.1, 1)), (-1, 0, (0.41, 0.1)), (-0.01, -0.01, (0.82, 0.1)), (-0.1, 0, (0.82 / 1.1, 0.1))],
)
def test_a_win_that_follows_an_action_does_not_make_up_for_the_reward_that_it_missed(prompts, played, other, worths):
    first = {"go": Option(0.5, "There.", Ending(played)), "look": Option(0.5, "A view.", Ending(other))}
    states = {(): first, (("go", "There."),): {"take": Option(1.0, "Won.", WON)}}
    assert mean_share(prompts, states, "go") == pytest.approx(worths[0] / sum(worths), abs=0.02)


def test_in_a_game_of_fines_alone_the_action_that_is_not_fined_is_favoured(prompts):
    first = {"go": Option(0.5, "There.", Ending(-1.0)), "look": Option(0.5, "A view.", Ending())}
    states = {(): first, (("go", "There."),): {"take": Option(1.0, "Won.", Ending(0.0, True, True))}}
    assert mean_share(prompts, states, "look") == pytest.approx(0.1 / 0.11, abs=0.02)


@pytest.mark.parametrize("looking", [0.1, 0.5])
def test_looking_is_not_unlearnt_for_a_guess_between_two_though_no_episode_has_looked(prompts, looking):
    guessing = (1 - looking) / 2
    options = {"go": Option(guessing, "Won.", WON), "take": Option(guessing, "Lost.", LOST)}
    states = {(): options | {"look": Option(looking, "A view.", Ending())}}
    assert mean_share(prompts, states, "look") == pytest.approx(looking, abs=0.02)


@pytest.mark.parametrize(("reply", "other", "revise"), [("There.", WON, 0), ("Nothing happens.", Ending(), 1)])
def test_a_draft_of_unknown_worth_is_kept_and_a_refused_one_is_not(prompts, reply, other, revise):
    states = {(): {"go": Option(0.5, reply, Ending()), "take": Option(0.5, "Done.", other)}}
    step = taught_first(prompts, states, 0)
    assert (step.revise_label, step.target.text) == (revise, "take" if revise else "go")


def test_an_action_that_is_refused_only_once_it_is_done_is_not_favoured(prompts):
    options = {"go": Option(0.5, "There.", Ending()), "take": Option(0.5, "Done.", Ending())}
    later = {"take": Option(0.5, "Nothing happens.", Ending()), "go": Option(0.5, "Far.", Ending())}
    states = {(("take", "Done."), *(("look", "A view."),) * count): later for count in range(3)}
    assert mean_share(prompts, {(): options} | states, "take") == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("endings", "stake"), [((WON, Ending()), 1), ((LOST, Ending()), 1 / 3), ((LOST, LOST), 2 / 3)])
def test_a_state_weighs_what_can_be_won_or_lost_there(prompts, endings, stake):
    options = {
        it: Option(1 / 3, "Done.", end) for it, end in zip(("go", "take", "look"), (Ending(), *endings), strict=True)
    }
    assert sum(dict(taught_first(prompts, {(): options}, 0).extra(FAVOURED)).values()) == pytest.approx(stake)
