"""The `paper` overlay against Eq. 4-8, written in NumPy from the episodes' own fields."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr, softmax

from comap_jax.agents.comap import Comap
from comap_jax.agents.warmup import WarmupAgent
from comap_jax.data.episode import ABSENT
from comap_jax.data.history import History, command
from comap_jax.experiment import configuration
from comap_jax.rollout.demonstrations import transcribe
from comap_jax.training.step import TrainState, gradients_of
from tests.bench import randomised
from tests.objectives.reference import read
from tests.scripted import Script, Stage


@pytest.fixture(scope="module")
def paper():
    return configuration.load(["alfworld_qwen3_4b", "paper"], [])[0]


@pytest.fixture(scope="module")
def episodes(bench, paper):
    """A demonstration, two-branch labels, and a round's episodes in which the gate both opened and stayed shut."""
    labelled = bench.play(
        bench.tasks[1:3], agent=WarmupAgent(), supervision=bench.supervision(expert=True, settings=paper.labeling)
    )
    first, *rest = labelled[0].steps
    labelled[0] = dataclasses.replace(
        labelled[0], steps=(dataclasses.replace(first, revise_label=1.0, target=first.expert), *rest)
    )
    terms = {"supervision": bench.supervision(settings=paper.labeling, rewards=False), "sample_predictions": True}
    played = [bench.play(bench.tasks[3:4], agent=Comap(tau, 0.0), **terms)[0] for tau in (0.0, 1.0)]
    assert {step.revised for episode in played for step in episode.steps} == {False, True}
    return [transcribe(bench.demonstrations[0], bench.prompts, bench.env.language)], labelled, played


def sample(step):
    return tuple(step.extra("sampled_prediction"))


def equations(bench, episodes, teacher, probes):
    """Each term, as an expectation over its data set."""
    demonstrated, labelled, played = (
        [pair for episode in own for pair in History.along(bench.prompts, episode)] for own in episodes
    )
    policy, student = bench.weights["policy"], bench.weights["world_model"]

    def nll(weights, prompt, ids):
        return -log_softmax(read(bench, weights, prompt, ids)[0], axis=-1)[range(len(ids)), ids].sum()

    def bce(prompt, label):
        p = read(bench, policy, prompt, (0,))[1]
        return -label * np.log(p) - (1 - label) * np.log(1 - p)

    def divergence(h, s):
        q_teacher = softmax(read(bench, teacher, h.predicting(s.action, s.observation), sample(s))[0], axis=-1)
        q_student = softmax(read(bench, student, h.predicting(s.action), sample(s))[0], axis=-1)
        return rel_entr(q_teacher, q_student).sum(-1).mean()

    def gated(s):
        return s.prediction if s.agreement >= 0.6 else s.draft_outcome

    rolled = [(h, s.action, s.observation) for h, s in (*demonstrated, *labelled, *played)]
    rolled += [(h, command(h, s.draft), s.draft_outcome) for h, s in labelled if probes and s.overruled]
    losses = {
        "expert_action": [nll(policy, h.drafting(), s.expert.ids) for h, s in (*demonstrated, *labelled)],
        "branch_action": [nll(policy, h.refining(s.draft, s.prediction, ABSENT), s.target.ids) for h, s in labelled],
        "branch_revise": [bce(h.reflecting(s.draft, s.prediction), s.revise_label) for h, s in labelled],
        "next_state": [nll(student, h.predicting(action), real.ids[:6]) for h, action, real in rolled],
        "gate_action": [
            nll(policy, h.refining(s.draft, gated(s), ABSENT), (s.refined if s.revised else s.draft).ids)
            for h, s in played
        ],
        "gate_revise": [bce(h.reflecting(s.draft, gated(s)), s.revised) for h, s in played],
        "self_distillation": [divergence(h, s) for h, s in played],
    }
    return {name: np.mean(values) for name, values in losses.items() if values}


@pytest.mark.parametrize("warm_up", [True, False], ids=["eq 4 and 5", "eq 6 to 8"])
def test_each_term_and_their_sum_are_the_papers(bench, paper, episodes, warm_up):
    objective, teacher = paper.warmup_objective if warm_up else paper.round_objective, randomised(bench.weights, 3)
    episodes, teacher = (*episodes[:2], [] if warm_up else episodes[2]), teacher["world_model"]
    examples = bench.examples(objective, [episode for own in episodes for episode in own], paper.advantages)
    state = TrainState(bench.weights, {"self_distillation": teacher}, {})
    step = jax.jit(functools.partial(gradients_of, bench.model, objective))
    _, metrics = step(state, {}, bench.batch(objective, examples=examples), jax.random.key(0))

    expected = equations(bench, episodes, teacher, probes=warm_up)
    assert {name[5:]: value for name, value in metrics.items() if name.startswith("loss/")} == pytest.approx(
        expected, rel=1e-4
    )
    alpha, beta, eta = 1.0, 0.01, 0.5
    coefficients = {"gate_action": alpha, "gate_revise": beta, "self_distillation": eta}
    assert metrics["loss"] == pytest.approx(sum(coefficients.get(n, 1) * x for n, x in expected.items()), rel=1e-4)


def test_distillation_follows_a_sample_of_the_students(episodes):
    assert all(sample(step) != step.action_prediction.ids for step in episodes[2][0].steps)


@pytest.mark.parametrize("agrees", [True, False])
def test_the_world_state_gate_compares_the_student_with_the_teacher_and_the_agent_acts_on_it(bench, paper, agrees):
    stage = Stage(bench, lambda *_: "go sink", lambda *_: "At stove. You see egg.", agent=Comap())
    stage.actor = dataclasses.replace(stage.actor, supervision=bench.supervision(settings=paper.labeling, teacher=True))
    stage.teacher = Script(bench.tokenizer, lambda *_: "At stove. You see egg." if agrees else "At table.")
    (step,) = stage.play().steps
    assert step.observation.text in stage.teacher.heard[0][-1] and len(stage.teacher.heard) == 1
    # The student is wrong either way. Only the teacher's dissent brings in the real outcome.
    assert (step.state_gated, step.saw_outcome) == (not agrees, not agrees)
    assert (step.prediction if agrees else step.observation).text in stage.policy.heard[-1][-1]
