"""A label says which action led to the better end."""

import collections
import dataclasses
import functools
import random

import pytest

from comap_jax import envs
from comap_jax.agents.policy import Decoding
from comap_jax.data.episode import UNKNOWN, Step
from comap_jax.data.prompts import flatten
from comap_jax.envs.pool import Pool
from comap_jax.evaluation import replays
from comap_jax.objectives import advantages
from comap_jax.objectives.policy import RefinedAction
from comap_jax.objectives.world import NextState, RewardAndEnd
from comap_jax.rollout import labels
from comap_jax.rollout.episodes import Actor
from comap_jax.rollout.labeler import Labeling, Supervision
from comap_jax.rollout.scheduler import Scheduler
from tests.parts import made
from tests.scripted import PROMPTING, Script, Stage
from tests.wires import Wires


@dataclasses.dataclass(frozen=True)
class Told:
    """Each decision is "draft", or "draft?refined" if the gate stays shut, or "draft!refined" if it opens."""

    script: tuple

    async def decide(self, turn):
        prompts, told = turn.history.prompts, self.script[len(turn.history.past)]
        draft, _, refined = told.replace("!", "?").partition("?")
        step = Step(prompts.action(draft), prompts.action(draft), prompts.observation("The alarm rings."))
        if refined:
            step = dataclasses.replace(step, refined=prompts.action(refined), revised="!" in told)
        return dataclasses.replace(step, action=step.refined) if step.revised else step


def reads_the_note(messages, _):
    return "cut " + [text for text in messages if "note" in text][-1].split()[-1].rstrip(".")


def run(bench, job, policy=reads_the_note, calls=None):
    with Pool(functools.partial(Wires, calls=calls), 0) as pool:
        return Scheduler({"policy": Script(bench.tokenizer, policy)}, pool, 1).run([job])[0]


def actor(bench, *script, settings=Labeling(branches=0), **supervision):  # noqa: B008
    prompts, steps = Stage(bench, prompting=PROMPTING).actor.prompts, len(script)
    terms = Supervision(settings, **{"snapshots": True, "expert": False, "rewards": True, "max_steps": 5} | supervision)
    return Actor(Told(script), prompts, envs.Language(), Decoding(), steps, terms, predict_actions=False)


def play(bench, *script, policy=reads_the_note, calls=None, **options):
    job = functools.partial(actor(bench, *script, **options).play, task="red blue", seed="")
    return run(bench, job, policy, calls)


def labelled(*episodes):
    group = labels.by_group(episodes, envs.Language())
    return [[(step.revise_label, step.target.text) for step in episode.steps] for episode in group]


def test_a_fatal_draft_is_never_kept_and_the_steps_before_it_are_not_known(bench):
    lost = play(bench, "cut red", "cut green")
    assert labelled(lost) == [[(UNKNOWN, ""), (1, "")]]
    won = play(bench, "cut red", "cut blue")
    assert labelled(lost, won) == [[(0, "cut red"), (1, "cut blue")], [(0, "cut red"), (0, "cut blue")]]


def test_a_valid_draft_that_wins_later_than_another_is_revised(bench):
    assert labelled(play(bench, "wait", "cut red", "cut blue")) == [[(1, "cut red"), (0, "cut red"), (0, "cut blue")]]


def test_a_refusal_is_no_progress_and_a_new_outcome_is_no_reason_to_keep(bench):
    assert labelled(play(bench, "fly", "cut red", "wait")) == [[(1, ""), (UNKNOWN, ""), (UNKNOWN, "")]]


def test_without_rewards_only_refusals_are_labelled(bench):
    episode = play(bench, "fly", "cut red", "cut green?cut blue", rewards=False, settings=Labeling())
    assert [(step.revise_label, step.target.text) for step in episode.steps] == [(1, ""), *[(UNKNOWN, "")] * 2]


def examples(bench, term, episode):
    prompts = actor(bench).prompts
    made = advantages.decisions(episode, [0.0] * len(episode.steps), prompts, advantages.Advantages(), random.Random(0))
    decode = bench.tokenizer.decode
    return [(decode(flatten(it.prompt)), decode(it.tokens)) for own in made for it in term.examples(own)]


def test_a_probed_correction_trains_the_refiner_though_it_was_never_played_and_the_episode_failed(bench):
    episode = play(bench, "cut green?cut red")
    assert not episode.success and labelled(episode) == [[(1, "cut red")]]
    assert [target for _, target in examples(bench, RefinedAction(), episode)] == ["cut red<|end|>"]


def test_the_refiner_learns_to_keep_a_good_draft_after_a_false_alarm(bench):
    (episode,) = labels.by_group([play(bench, "cut red?cut green", "cut blue")], envs.Language())
    ((prompt, target),) = examples(bench, RefinedAction(), episode)
    assert "The alarm rings." in prompt and target == "cut red<|end|>"


@pytest.mark.parametrize(
    ("decision", "policy", "label"),
    [
        ("wait?cut red", reads_the_note, (1, "cut red")),
        ("cut red?wait", reads_the_note, (0, "cut red")),
        ("wait?cut red", lambda *_: "cut green", (UNKNOWN, "")),
    ],
)
def test_two_branches_are_played_out_by_the_policy(bench, decision, policy, label):
    episode = play(bench, decision, "wait", "wait", policy=policy, settings=Labeling(branches=1))
    assert (episode.steps[0].revise_label, episode.steps[0].target.text) == label
    assert "says" in episode.steps[0].observation.text


def test_the_papers_warm_up_stays_on_the_demonstration_and_keeps_a_draft_that_ends_no_worse(bench):
    options = {"expert": True, "settings": made(Labeling, continuation="policy")}
    for policy, label in ((reads_the_note, (1, "cut red")), (lambda *_: "cut green", (0, "wait"))):
        episode = play(bench, "wait", "wait", "wait", policy=policy, **options)
        assert [step.action.text for step in episode.steps] == ["cut red", "cut blue"]
        assert (episode.steps[0].revise_label, episode.steps[0].target.text) == label


@pytest.mark.parametrize(
    "options",
    [
        {"settings": Labeling(branches=2)},
        {"expert": True},
        {"expert": True, "settings": made(Labeling, continuation="policy")},
    ],
)
def test_every_real_step_and_expert_query_is_counted(bench, options):
    calls = collections.Counter()
    episode = play(bench, "fly?wait", "cut green!cut red", "cut red?cut blue", calls=calls, **options)
    assert (episode.real_steps, episode.expert_queries) == (calls["step"], calls["expert"])
    assert episode.real_steps > 2 * len(episode.steps)


def test_the_world_model_learns_repeated_steps_probed_drafts_rewards_and_ends(bench):
    episode = play(bench, "fly", "fly", "cut green!cut red", "cut blue")
    assert episode.steps[1].repeated

    def learnt(term, back):
        return [(prompt.split("<|end|>")[back], text[:-7]) for prompt, text in examples(bench, term, episode)]

    assert learnt(NextState(), -2) == [
        *[("fly", "Nothing happens.")] * 2,
        ("cut red", "1 to go. The note says blue."),
        ("cut green", "The alarm rings."),
        ("cut blue", "All quiet."),
    ]
    assert learnt(RewardAndEnd(), -4)[2:] == [("cut red", "on"), ("cut green", "lost"), ("cut blue", "won 1")]


def test_revisions_are_judged_by_playing_the_draft_out(bench):
    def verdicts(*script):
        evaluated = dataclasses.replace(actor(bench, *script), supervision=None)
        episode = run(bench, functools.partial(evaluated.play, task="red blue", seed=""))
        return run(bench, functools.partial(replays.try_drafts, episode=episode, actor=evaluated))[1]

    assert verdicts("cut green!cut red", "cut blue") == [(True, False, True), (False, True, True)]
    assert verdicts("cut red!cut green", "cut blue") == [(True, True, False)]
