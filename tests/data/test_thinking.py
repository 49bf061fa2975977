"""Drafts that are a thought and an action. The oracles are Qwen3's published templates, and the sampler."""

import dataclasses
import random

import numpy as np
import pytest
import transformers
from scipy.special import log_softmax

from comap_jax.agents.comap import Comap
from comap_jax.agents.react import React
from comap_jax.agents.thoughts import ChainOfThought
from comap_jax.data.actions import split_reply
from comap_jax.data.episode import Step
from comap_jax.data.history import History, command
from comap_jax.data.prompts import Prompting, Prompts, flatten
from comap_jax.envs.protocol import told
from comap_jax.errors import UserError
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.objectives import advantages
from comap_jax.objectives.policy import ExpertAction, OwnAction, PolicyGradient, RefinedDraft
from comap_jax.objectives.term import Decision
from comap_jax.rollout import moves
from comap_jax.rollout.demonstrations import transcribe
from tests import scripted
from tests.bench import PROMPTING, household
from tests.conftest import qwen3_template
from tests.data.test_prompts import TURNS, assert_prompts_are_the_official_ones, played
from tests.objectives.reference import read
from tests.parts import made

THOUGHT = "The mug is on the desk, so go back."
SETTINGS = Prompting(policy_system="Play.", thought_tokens=16, think_block=True)


@pytest.fixture(scope="module")
def qwen3(smollm2):
    def with_template(name):
        wrapped = transformers.AutoTokenizer.from_pretrained(smollm2, chat_template=qwen3_template(name))
        wrapped.add_tokens(["<think>", "</think>"])
        return Tokenizer(wrapped)

    return with_template


def chat(*more):
    said = ("Find a mug.", *(text for turn in TURNS for text in turn))
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(said)]
    return [{"role": "system", "content": "Play."}, *turns, *more]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_instruct_2507"])
def test_with_thinking_off_prompts_are_the_published_templates(name, qwen3):
    assert_prompts_are_the_official_ones(qwen3(name))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507"])
def test_a_thought_and_its_action_have_the_ids_of_the_published_template(name, qwen3):
    prompts = Prompts(SETTINGS, tokenizer := qwen3(name), told(""))
    history, render = played(prompts), tokenizer.wrapped.apply_chat_template
    prompt, ids = history.thinking(prompts.action("go to desk 1"), THOUGHT)
    assert list(flatten(prompt)) == render(chat(), add_generation_prompt=True)["input_ids"]
    whole = render(chat({"role": "assistant", "content": "go to desk 1", "reasoning_content": THOUGHT}))["input_ids"]
    assert [*flatten(prompt), *ids] == whole[:-1]  # A line break follows the end of a turn.
    draft = prompts.drafted(ids, ())
    assert split_reply(draft.text)[:2] == (THOUGHT, "go to desk 1")

    # Reflection reads the draft as an earlier turn, from which the template drops the thought.
    future = prompts.observation("A desk.")
    asked = {"role": "user", "content": SETTINGS.before_future + future.text + SETTINGS.ask_refined}
    official = render(chat({"role": "assistant", "content": "go to desk 1"}, asked), tokenize=False)
    assert tokenizer.decode(flatten(history.reflecting(draft, future))).startswith(official)


def test_a_template_that_always_thinks_is_given_an_empty_thought_and_none_is_read_as_an_action(qwen3):
    tokenizer = qwen3("qwen3_thinking_2507")
    prompts = Prompts(Prompting(policy_system="Play."), tokenizer, told(""))
    whole = tokenizer.wrapped.apply_chat_template(chat({"role": "assistant", "content": "look"}), tokenize=False)
    assert tokenizer.decode(flatten(played(prompts).drafting())) + "look<|im_end|>\n" == whole
    history = played(thinks := Prompts(SETTINGS, tokenizer, told("")))
    assert command(history, thinks.drafted(thinks.action("go to desk 1").ids, ())).text == ""


def test_thinking_is_refused_where_it_cannot_work(qwen3):
    with pytest.raises(UserError, match="has no thinking mode"):
        Prompts(SETTINGS, qwen3("qwen3_instruct_2507"), told(""))
    with pytest.raises(UserError, match="drops earlier think blocks"):
        dataclasses.replace(SETTINGS, keep_thoughts=True)
    with pytest.raises(UserError, match="Give thoughts a budget"):
        Prompting(think_block=True)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507"])
def test_a_demonstrated_thought_is_cut_to_its_budget_and_closed(name, qwen3):
    prompts = Prompts(SETTINGS, qwen3(name), told(""))
    _, ids = played(prompts).thinking(prompts.action("look"), THOUGHT * 9)
    thought, action, _ = split_reply(prompts.drafted(ids, ()).text)
    assert action == "look" and len(thought) > 20 and (THOUGHT * 2).startswith(thought)
    assert prompts.thinking.ran_out(ids) and ids[16:].index(prompts.template.think_marks[1]) == 1


@pytest.mark.parametrize("keep", [False, True])
def test_only_the_policy_may_read_earlier_thoughts(bench, keep):
    def policy(messages, _):
        return "take egg" if "likely outcome" in messages[-1] else "Thought: Onions keep.\nAction: go pantry"

    settings = dataclasses.replace(scripted.PROMPTING, thought_tokens=64, keep_thoughts=keep)
    stage = scripted.Stage(bench, policy, prompting=settings, agent=Comap(), max_steps=2)
    first, _ = stage.play().steps
    assert (first.action.text, first.prediction.text) == ("go pantry", first.observation.text)
    assert not any("Onions keep" in text for heard in stage.world.heard for text in heard)
    assert stage.policy.heard[-1][1] == stage.policy.heard[-1][3] == (first.draft.text if keep else "go pantry")


@pytest.mark.parametrize(
    ("agent", "changes"),
    [
        (React(), {"thought_tokens": 5}),
        (Comap(tau_p=0.0, tau_q=0.0), {"thought_tokens": 5, "keep_thoughts": True}),
        (made(ChainOfThought, question="Why?"), {"note_tokens": 32, "context_length": 128}),
    ],
)
def test_the_policy_gradient_scores_what_was_sampled_as_it_was_sampled(bench, agent, changes):
    prompts = Prompts(dataclasses.replace(PROMPTING, **changes), bench.tokenizer, told(""))
    (episode,) = bench.play(bench.tasks[:1], agent=agent, prompts=prompts, predict_actions=False)
    made = advantages.decisions(episode, [1.0] * 3, prompts, advantages.Advantages(), random.Random(0))
    examples = [example for decision in made for example in PolicyGradient().examples(decision)]
    for example in examples:
        logits, _ = read(bench, bench.weights["policy"], example.prompt, example.tokens)
        found = log_softmax(logits / 0.7, axis=-1)[range(len(logits)), example.tokens]
        np.testing.assert_allclose(found, example.log_probs, atol=1e-4)

    # A random model seldom ends its thought, so that is done for it, and what it did not choose is not scored.
    closer, written = prompts.thinking.closer, sum(len(step.draft.ids + step.refined.ids) for step in episode.steps)
    closed = [step.draft.ids[5:][: len(closer)] for step in episode.steps if len(step.draft.ids) > 5]
    assert set(closed) == ({closer} if closer else set())
    assert sum(len(example.tokens) for example in examples) == written - len(closed) * len(closer)
    assert all(bool(step.note_read) == isinstance(agent, ChainOfThought) for step in episode.steps)


def test_the_experts_thought_is_imitated_only_if_there_is_a_budget_for_it(bench):
    shown = moves.demonstrate(household(), scripted.TASK, 16, 0.0, "", thinks=True)

    def taught(budget):
        prompts = Prompts(dataclasses.replace(scripted.PROMPTING, thought_tokens=budget), bench.tokenizer, told(""))
        decisions = (Decision(*pair) for pair in History.along(prompts, transcribe(shown, prompts, bench.env.language)))
        return [prompts.sampled(it.tokens, ()).text for one in decisions for it in ExpertAction().examples(one)]

    assert taught(0)[-2:] == ["go basket", "put onion"]
    assert taught(64)[0].startswith("Thought: I need onion unseen\nAction: go ")
    assert taught(64)[-3:-1] == [
        "Thought: I need onion here\nAction: take onion",
        "Thought: I hold onion for basket\nAction: go basket",
    ]


def test_a_better_action_is_learnt_after_the_drafts_own_thought(bench):
    prompts = Prompts(dataclasses.replace(scripted.PROMPTING, thought_tokens=64), bench.tokenizer, told(""))
    draft, history = prompts.action("Thought: Hm.\nAction: go sink"), played(prompts, turns=[])
    step = Step(command(history, draft), draft, target=prompts.action("go pantry"))
    (better,), (own,) = (term.examples(Decision(history, step, won=True)) for term in (RefinedDraft(), OwnAction()))
    assert bench.tokenizer.decode(flatten(better.prompt)) == "Find a mug.<|end|>Thought: Hm.\nAction:"
    assert bench.tokenizer.decode(better.tokens) == " go pantry<|end|>"
    assert (own.prompt, own.tokens) == (history.drafting(), draft.ids)
