"""The warm-up's sources: the expert, a file, and play with neither."""

import dataclasses
import functools
import json

import pytest

from comap_jax import envs
from comap_jax.backbones.settings import Model
from comap_jax.data.episode import ABSENT
from comap_jax.data.history import History
from comap_jax.envs.alfworld.events import NAME
from comap_jax.envs.near_misses import NearMisses
from comap_jax.errors import UserError
from comap_jax.experiment.sections import Env, Warmup
from comap_jax.experiment.settings import Experiment
from comap_jax.objectives.objective import Objective
from comap_jax.objectives.policy import RefinedAction, Revise
from comap_jax.objectives.term import Decision
from comap_jax.objectives.world import NextState
from comap_jax.rollout.demonstrations import read_demonstrations
from comap_jax.run.context import RolloutContext
from comap_jax.run.demonstrations import Demonstrations
from examples.guessing import Guessing
from tests.parts import made


def demonstrated(bench, make_env, count, model=Model(), **warmup):  # noqa: B008
    experiment = Experiment(env=Env(workers=0, max_steps=6), model=model, warmup=made(Warmup, **warmup))
    with RolloutContext(experiment, make_env) as context:
        source = Demonstrations(context)
        job = source.job(bench.prompts)
        return bench.run(
            [functools.partial(job, task=t, seed=f"{t}!", group=0) for t in source.tasks(count, "")], make_env
        )


def scored(bench, term, episodes):
    return [example for episode in bench.examples(Objective((term,)), episodes) for s in episode for _, example in s]


def test_a_rehearsed_slip_teaches_reflection_to_give_the_experts_action(bench):
    many_tasks = functools.partial(envs.make, "household")
    episodes = demonstrated(bench, many_tasks, 12, mistake_rate=0.4, rehearsal=1.0)
    steps = [step for episode in episodes for step in episode.steps]
    slips = [step for step in steps if step.action != step.expert]
    assert 0 < len(slips) < len(steps)
    assert [e.value for e in scored(bench, Revise(), episodes)] == [step.action != step.expert for step in steps]
    refined = scored(bench, RefinedAction(), episodes)
    assert [example.tokens for example in refined] == [step.expert.ids for step in slips]
    assert not scored(bench, Revise(predictions_only=True), episodes)
    assert not scored(bench, Revise(), demonstrated(bench, many_tasks, 12, mistake_rate=0.4))


def test_a_file_is_imitated_but_for_its_failures_and_a_missing_reply_is_not_learnt(bench, tmp_path):
    said = [("user", "Begin."), ("assistant", "Thought: half.\nAction: guess 8"), ("user", "No."), ("assistant", "go")]
    record = {"messages": [{"role": role, "content": text} for role, text in said]}
    (tmp_path / "demos.jsonl").write_text(f"{json.dumps(record)}\n{json.dumps(record | {'success': False})}\n")
    episodes = demonstrated(bench, Guessing, 5, demonstrations_from=str(tmp_path / "demos.jsonl"))
    assert {episode.task: [step.expert.text for step in episode.steps] for episode in episodes} == {
        "demos.jsonl:1": ["guess 8", "go"],
        "demos.jsonl:2": ["", ""],
    }
    assert [e.tokens for e in scored(bench, NextState(), episodes)] == [bench.prompts.observation("No.").ids] * 2


class Lucky(Guessing):
    """Whatever is played, even tasks are won at the second step."""

    def reset(self, task):
        self.steps, self.wins = 0, int(task[-1]) % 2 == 0
        return dataclasses.replace(super().reset(task), admissible=())

    def step(self, action):
        self.steps += 1
        seen = dataclasses.replace(super().step("guess 1"), text=f"Step {self.steps}.", admissible=())
        return dataclasses.replace(seen, done=self.steps == 2, success=self.steps == 2 and self.wins)


def test_with_no_expert_only_wins_are_imitated(bench):
    episodes = demonstrated(bench, Guessing, 16)
    assert {episode.success for episode in episodes} == {True, False}
    for episode in episodes:
        assert [step.expert for step in episode.steps] == [
            s.action if episode.success else ABSENT for s in episode.steps
        ]


def test_a_model_from_scratch_with_nothing_to_learn_from_is_refused(bench):
    with pytest.raises(UserError, match="needs an expert, admissible actions or"):
        demonstrated(bench, Lucky, 1)


def imported(tmp_path, *said):
    """`said` alternates between the user and the assistant. A pair is a text and its marks."""
    pairs = [(it, {}) if isinstance(it, str) else it for it in said]
    messages = [{"from": ("human", "gpt")[n % 2], "value": text, **marks} for n, (text, marks) in enumerate(pairs)]
    (tmp_path / "demos.json").write_text(json.dumps([{"conversations": messages}]))
    return read_demonstrations(str(tmp_path / "demos.json"), envs.Language())[0]


@pytest.mark.parametrize("answer", ["OK", ("Ok. I'll follow your instructions.", {"loss": False})])
def test_acknowledged_rules_are_no_turn_and_thoughts_are_kept_apart(tmp_path, answer):
    shown = imported(tmp_path, "Rules.", answer, "Task.", "Thought:\nIt is near.\n\nAction:\ngo", "Observation: Here.")
    assert (shown.opening, shown.turns, shown.thoughts) == ("Task.", [("go", "go", "Here.", None)], ("It is near.",))


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"weight": 0}, {"Loss": "False"}, {"train": False}, {"loss_mask": 0.0}, {"masked": True}]
)
def test_a_marked_turn_is_played_and_not_taught(tmp_path, mark):
    shown = imported(tmp_path, "Task.", ("jump", mark), "Ouch.", ("walk", {"weight": 1, "loss": None}))
    assert [turn[:2] for turn in shown.turns] == [(None, "jump"), ("walk", "walk")]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("<think>Hm.</think>", "turn 1 holds no action"),
        ("Thought: I should walk.", "turn 1 holds no action"),
        ("Action: search\nAction Input: {}", "more than a line"),
        (("walk", {"weight": 0.5}), "either learnt or not"),
        (("walk", {"mask": True}), "opposite things"),
        (("walk", {"loss": True, "weight": 0}), "both as learnt and as not"),
    ],
)
def test_a_turn_that_could_be_misread_is_refused_by_its_line(tmp_path, turn, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        imported(tmp_path, "Task.", turn)


def test_near_misses_teach_the_real_verdict_and_leave_the_demonstration_as_it_was(bench):
    many_tasks = functools.partial(envs.make, "household")
    plain, probed = (demonstrated(bench, many_tasks, 12, near_misses=count, minimal_pairs=0) for count in (0, 3))
    env, refusal, refused = many_tasks(), bench.prompts.observation("Nothing happens.").ids[:1], []
    for before, episode in zip(plain, probed, strict=True):
        assert [dataclasses.replace(step, extras="") for step in episode.steps] == list(before.steps)
        assert episode.real_steps == before.real_steps + 3 * len(episode.steps)
        seen = env.reset(episode.task)
        for history, step in History.along(bench.prompts, episode):
            _, *verdicts = NextState().examples(Decision(history, step))
            refused += (verdict.tokens == refusal for verdict in verdicts)
            assert refused[-3:] == [bench.tokenizer.decode(it.prompt[-2]) not in seen.admissible for it in verdicts]
            seen = env.step(step.action.text)
    assert 0.25 < sum(refused) / len(refused) < 0.75
    for episode in demonstrated(bench, many_tasks, 3, minimal_pairs=1):
        verdicts = [(verdict,) for step in episode.steps for _, verdict in step.extra("near_misses", ())]
        assert 0 < verdicts.count(refusal) <= len(verdicts) / 2


def test_minimal_pairs_set_each_legal_verb_beside_an_invalid_twin_that_differs_in_one_name():
    plan = ["go to desk 1", "take mug 2 from desk 1"]
    legal = ["go to shelf 1", "go to shelf 2", "take mug 1 from desk 1", "take pen 1 from desk 1", "inventory"]
    twins = set()
    for seed in range(200):
        walk, wrong_walk, take, wrong_take = NearMisses(plan, str(seed)).pairs(legal, 1)
        assert walk in legal[:2] and take in legal[2:4]
        for valid, twin in ((walk, wrong_walk), (take, wrong_take)):
            assert twin not in legal
            assert len(set(NAME.findall(valid)) ^ set(NAME.findall(twin))) == 2
            twins.add(twin)
    assert {"go to shelf 3", "go to desk 1", "take mug 3 from desk 1", "take pen 1 from desk 2"} <= twins


def test_a_thought_in_a_field_of_its_own_or_an_unopened_block_is_read(tmp_path):
    said = [{"content": "go", "reasoning_content": "It is\nnear."}, {"content": "So\ntake it.\n</think>\n\ntake"}]
    messages = [it for turn in said for it in ({"role": "user", "content": "Here."}, {"role": "assistant"} | turn)]
    (tmp_path / "demos").write_text(json.dumps({"messages": messages}))
    (shown,) = read_demonstrations(str(tmp_path / "demos"), envs.Language())
    assert (shown.thoughts, [turn[1] for turn in shown.turns]) == (("It is near.", "So take it."), ["go", "take"])
