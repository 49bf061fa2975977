import dataclasses
import functools
import os
import random

import pytest

from comap_jax import envs
from comap_jax.data.episode import Step
from comap_jax.data.history import History
from comap_jax.data.prompts import flatten
from comap_jax.errors import UserError
from comap_jax.objectives.advantages import Advantages
from comap_jax.objectives.objective import Objective
from comap_jax.rollout import moves
from comap_jax.rollout.labeler import Labeling
from comap_jax.sampling.sampler import Batching
from tests.bench import EVERY_TERM, assert_trees_close, household
from tests.parts import made


class Plain(envs.Environment):
    """Household with no snapshots and no expert: asking for either fails the test."""

    def __init__(self):
        self.game = household()

    def tasks(self, split):
        return self.game.tasks(split)

    def reset(self, task):
        return self.game.reset(task)

    def step(self, action):
        return self.game.step(action)


class Expertless(Plain):
    def snapshot(self):
        return self.game.snapshot()

    def restore(self, saved):
        self.game.restore(saved)


@dataclasses.dataclass(frozen=True)
class Scripted:
    """Drafts, predicts and refines as told, one triple a step."""

    script: tuple

    async def decide(self, turn):
        draft, prediction, refined = self.script[len(turn.history.turns)]
        prompts = turn.history.prompts
        step = Step(prompts.action(draft), prompts.action(draft), prompts.observation(prediction))
        return (
            dataclasses.replace(step, action=prompts.action(refined), refined=prompts.action(refined), revised=True)
            if refined
            else step
        )


def scripted(bench, script, make_env=household, **supervision):
    (episode,) = bench.play(
        bench.tasks[:1],
        make_env,
        agent=Scripted(script),
        max_steps=len(script),
        supervision=bench.supervision(**supervision),
    )
    return episode


def texts(episode):
    return [(step.draft.ids, step.prediction.ids, step.action.ids, step.observation.text) for step in episode.steps]


@pytest.mark.slow
def test_episodes_do_not_depend_on_workers_or_on_how_many_share_the_sampler(bench):
    together = bench.play(bench.tasks[:7], supervision=bench.supervision())
    assert bench.play(bench.tasks[:7], supervision=bench.supervision(), workers=2) == together
    alone = bench.play(bench.tasks[:7], batching=Batching(1, 1, 8, 4), supervision=bench.supervision())
    assert list(map(texts, alone)) == list(map(texts, together))


def test_the_history_holds_the_very_ids_that_were_sampled(bench):
    episode, end = bench.episodes[0], (bench.tokenizer.end_of_turn,)
    expected = bench.tokenizer.encode("Play.") + end + episode.opening.ids
    for history, step in History.along(bench.prompts, episode):
        assert flatten(history.drafting()) == expected
        sample = step.refined if step.revised else step.draft
        if sample.text.strip() == step.action.text:
            assert step.action.ids == sample.ids
        expected += bench.prompts.body(step.action) + end + step.observation.ids
    assert any(bench.tokenizer.encode(step.action.text) != bench.prompts.body(step.action) for step in episode.steps)


def test_the_world_state_gate_compares_with_the_drafts_own_outcome(bench):
    game = household()
    game.reset(bench.tasks[0])
    at_sink, at_stove = game.step("go sink").text, game.step("go stove").text
    right, wrong = scripted(bench, [("go sink", at_sink, None), ("go stove", "Nothing happens.", "wash")]).steps
    assert (right.agreement, right.state_gated) == (1.0, False)
    assert (wrong.agreement, wrong.state_gated, wrong.draft_outcome.text) == (0.0, True, at_stove)
    assert wrong.observation.text == "Nothing happens."


def test_probing_leaves_no_trace(bench):
    game = household()
    for episode in bench.episodes[:3]:
        game.reset(episode.task)
        assert [game.step(step.action.text).text for step in episode.steps] == [
            s.observation.text for s in episode.steps
        ]


def test_without_snapshots_only_executed_drafts_are_gated(bench):
    rejected, executed = scripted(
        bench, [("go stove", "?", "go sink"), ("go stove", "?", None)], Plain, snapshots=False
    ).steps
    assert (bool(rejected.draft_outcome), rejected.state_gated, executed.state_gated) == (False, False, True)


def test_two_branch_labels_name_the_better_action(bench):
    best = moves.demonstrate(household(), bench.tasks[0], 20, 0.0, "").turns[0][0]
    episode = scripted(
        bench,
        [("fly", "", None), (best, "", None)],
        expert=True,
        max_steps=20,
        settings=made(Labeling, expert_takeover=0.0),
    )
    assert [(step.revise_label, step.target.text) for step in episode.steps] == [(1, best), (0, best)]
    assert episode.expert_queries > 2


def test_the_agent_sees_a_real_outcome_only_when_told_to_act_on_gated_states(bench):
    class Surprising(Expertless):
        def step(self, action):
            return super().step("go sink")

    def first_step(act):
        supervision = bench.supervision(settings=made(Labeling, act_on_gated_states=act))
        return bench.play(bench.tasks[:1], Surprising, supervision=supervision)[0].steps[0]

    blind, told = first_step(False), first_step(True)
    assert (blind.state_gated, blind.saw_outcome, told.state_gated, told.saw_outcome) == (True, False, True, True)
    assert blind.prediction == told.prediction
    assert blind.p != told.p


def test_demonstrations_hold_failures_and_still_win(bench):
    demonstrations = [moves.demonstrate(household(), task, 40, 0.3, task) for task in bench.tasks]
    replies = [reply for d in demonstrations for _, _, reply, _ in d.turns]
    assert 0.1 < replies.count("Nothing happens.") / len(replies) < 0.3
    assert all(d.success for d in demonstrations)


class Scrambled(Expertless):
    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)

    def reset(self, task):
        self.steps = 0
        return super().reset(task)

    def step(self, action):
        self.steps += 1
        seen = dataclasses.replace(super().step(action), reward=self.random.gauss())
        done = seen.done or self.steps == 2
        return dataclasses.replace(seen, done=done, success=done and self.random.random() < 0.5)


@pytest.mark.parametrize("use_rewards", [False, True])
def test_scrambling_rewards_and_success_changes_the_gradient_only_if_they_are_used(bench, gradients, use_rewards):
    def gradient(seed):
        episodes = bench.play(
            bench.tasks[:1] * 4, functools.partial(Scrambled, seed), supervision=bench.supervision(rewards=use_rewards)
        )
        replayed = dataclasses.replace(bench.episodes[2], success=bool(seed))
        examples = bench.examples(Objective(EVERY_TERM), [*episodes, replayed], Advantages(use_rewards=use_rewards))
        return gradients(bench.batch(examples=examples))[0]

    if use_rewards:
        with pytest.raises(AssertionError):
            assert_trees_close(gradient(0), gradient(1), 1e-3)
    else:
        assert_trees_close(gradient(0), gradient(1), 0)


@pytest.mark.slow
def test_an_episode_whose_worker_dies_is_played_again(bench, tmp_path):
    class DiesOnce(Plain):
        def step(self, action):
            if not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return super().step(action)

    assert list(map(texts, bench.play(bench.tasks[:3], DiesOnce, workers=1))) == list(
        map(texts, bench.play(bench.tasks[:3]))
    )
    assert (tmp_path / "died").exists()


def test_an_environment_that_keeps_failing_stops_the_run_with_its_cause(bench):
    class Broken(Plain):
        def step(self, action):
            raise OSError("the simulator is gone")

    with pytest.raises(UserError, match=r"(?s)failed 3 times.*the simulator is gone"):
        bench.play(bench.tasks[:1], Broken)
