"""The oracle is the action that was put into the reply."""

import json
import random

import pytest

from comap_jax.data.actions import listed, names_an_action, split_reply

PIECES = [
    *("action:", "Action: ", ". Action: x", "**Action 2:**", "Thought:", "Observation:", "<think>", "</think>"),
    *("<action>", "</action>", "<answer>", "</answer>", "```", "`", "**", "\\boxed{", "{", "}", "(", ")", "]", ">"),
    *('"', "'", "\\", " ", "\n", "\r\n", "\t", "\u2028", "\x85", "é漢", "mug"),
]
FORMS = [
    "{}",
    "> {}",
    "`{}`",
    "Action: {}",
    "**Action:** {}",
    "**Action: {}**",
    "Thought: one action: wait. Or not.\nAction:\n{}",
    "Thought: it is time. Action: {}",
    "<think>\nAction: no\n</think>\n\n{}",
    "Action: no, wait.\n</think>\n{}",
    "I will do this:\n```json\n{}\n```",
    "<think>Hm.</think><action>{}</action>",
    "Action: <answer>{}</answer>",
    "<tool_call>\n{}\n</tool_call>",
    "So I play \\boxed{{{}}}.",
]
RUN_ONS = ["", "\n", "\nObservation: Done.\nThought: on.\nAction: stop", "\nObservation 1: Ok\n<action>stop</action>"]


def noise(rng, pieces=PIECES):
    return "".join(rng.choices(pieces, k=rng.randint(1, 6)))


@pytest.mark.parametrize("form", FORMS)
def test_a_call_survives_any_text_in_its_arguments_and_whatever_follows_it(form):
    rng = random.Random(form)
    for _ in range(300):
        call = f"{rng.choice(['note', 'Crm.Add'])}({json.dumps({noise(rng): [noise(rng)]}, ensure_ascii=False)})"
        reply = form.format(call) + rng.choice(RUN_ONS)
        assert split_reply(reply).action == call, reply


@pytest.mark.parametrize("form", ["{}", "Action: {}", "Thought: hm.\nAction: {}", "<think>Hm.</think>\n{}"])
def test_a_plain_command_survives_any_text_on_its_line(form):
    rng, pieces = random.Random(form), [piece for piece in PIECES if "\n" not in piece]
    for _ in range(500):
        command = rng.choice(["type 3 {}", "search[{}]"]).format(noise(rng, pieces)).strip()
        reply = form.format(command) + rng.choice(RUN_ONS)
        assert split_reply(reply).action == command, reply


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        ("Action: go\nAction: wash", ("", "go", "Action: wash")),
        ("Thought: a\nAction: go\nObservation: b", ("a", "go", "Observation: b")),
        ("North\nObservation: b\nAction: wash", ("", "North", "Observation: b\nAction: wash")),
        ("<action>go</action> <action>wash</action>", ("", "go", "")),
        ("Observation: a sink.\nAction: wash", ("Observation: a sink.", "wash", "")),
        ("Let me see.\nObservation: a sink\nAction: wash", ("Let me see. Observation: a sink", "wash", "")),
        ("Thought: a second thought: wait.\nAction: go", ("a second thought: wait.", "go", "")),
        ('Action: note({\n  "a": "b  c"\n})\nSo.', ("", 'note({ "a": "b  c" })', "So.")),
        ("My next action: go", ("My next", "go", "")),
        ("Near.</think>go", ("Near.", "go", "")),
        ("```Action: go```", ("", "go", "")),
        ("Not \\boxed{1} but \\boxed{\\frac{1}{2}}, of {1, 2}", ("Not \\boxed{1} but", "\\frac{1}{2}", "")),
    ],
)
def test_a_reply_is_cut_at_its_first_action(reply, parts):
    assert split_reply(reply) == parts


def test_a_thought_that_speaks_of_an_action_has_not_reached_one():
    assert names_an_action("Thought: so.\nAction:") and not names_an_action("Thought: the best action: to")


def test_a_number_is_no_bullet():
    assert listed("- a\n2. b\n3.5 cups\n-4 degrees") == ["a", "b", "3.5 cups", "-4 degrees"]
