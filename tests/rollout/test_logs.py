"""Logs as a run reads them, and the scores of predictions on them."""

import dataclasses
import json
import lzma

import pytest

from comap_jax.data.episode import Text
from comap_jax.envs.endings import Ending
from comap_jax.errors import UserError
from comap_jax.evaluation.logged import LoggedScores
from comap_jax.rollout.demonstrations import transcribe
from comap_jax.rollout.logs import Logs
from tests.data.test_tool_format import calling
from tests.manual import ROOT

ON, LOST, WON = Ending(), Ending(0, True), Ending(1, True, True)


def logs_of(folder, records):
    (folder / "logs.jsonl").write_text("\n".join(map(json.dumps, records)))
    return Logs(str(folder / "logs.jsonl"))


def chat(*calls, opening="Help."):
    turns = (
        (calling((name, {"to": to})), {"role": "tool", "tool_call_id": "0", "content": reply})
        for name, to, reply in calls
    )
    return [{"role": "user", "content": opening}, *(message for turn in turns for message in turn)]


def test_every_conversation_is_kept_and_its_outcome_is_that_of_its_last_call(tmp_path):
    said = [{"role": role, "content": text} for role, text in (("assistant", "Done.\nBye."), ("user", "Bye."))]
    greeting = [{"role": "system", "content": "Rules."}, {"role": "assistant", "content": "Hi!"}, said[1]]
    messages = [*greeting, *chat(("look", 1, "A."), ("pay", 2, "B.")), *said]
    outcomes = {"reward": 0}, {"success": True}, {}, {"reward": 0, "done": False}, {"rewards": [0, -1, 0], "won": False}
    played = list(logs_of(tmp_path, [{"messages": messages} | it for it in outcomes]).played.values())
    assert played[0].opening == "Bye.\n\nHelp."
    assert [turn[:3] for turn in played[0].turns] == [
        (None, 'look({"to": 1})', "A."),
        (None, 'pay({"to": 2})', "B."),
        (None, "Done.\nBye.", "Bye."),
    ]
    endings = [[ON, LOST, None], [ON, WON, None], [ON, None, None], [ON, ON, None], [ON, Ending(-1), LOST]]
    assert [[turn[3] for turn in it.turns] for it in played] == endings
    assert {turn[3] for it in logs_of(tmp_path, [{"messages": messages}]).played.values() for turn in it.turns} == {ON}


def test_what_real_agents_get_wrong_is_learnt_as_it_was(tmp_path):
    messages = [*chat(("look", 1, {"found": []}), ("look", 2, None), ("pay", 3, "Error: bad JSON."))]
    messages[-2]["tool_calls"][0]["function"]["arguments"] = '{"to": '
    messages += {"role": "assistant", "content": "Thought: Try.\nAction: wait"}, {"role": "user", "content": "Well?"}
    (played,) = logs_of(tmp_path, [{"messages": [*messages, calling(("a", {}), ("b", {}))]}]).played.values()
    assert [turn[1:3] for turn in played.turns] == [
        ('look({"to": 1})', '{"found": []}'),
        ('look({"to": 2})', ""),
        ('pay({"to": )', "Error: bad JSON."),
        ("wait", "Well?"),
        ("b()", None),
    ]


def test_a_tasks_conversations_are_held_out_together_unless_the_file_has_its_own_splits(tmp_path):
    records = [{"messages": chat(("look", 1, "A.")), "task_id": index % 10} for index in range(30)]
    logs = logs_of(tmp_path, records)
    train, test = ({logs.scene(task) for task in logs.tasks(split)} for split in ("train", "test"))
    assert (len(train), len(test), len(logs.tasks("test"))) == (8, 2, 6) and not train & test
    logs = logs_of(tmp_path, [*records, records[0] | {"task_id": "new", "split": "Validation"}])
    assert list(map(logs.scene, logs.tasks("test"))) == ["new"]
    with pytest.raises(UserError, match="needs tasks to train on"):
        logs_of(tmp_path, records[:1]).tasks("train")


def test_real_logs_are_read_whole(tmp_path):
    if not (archive := ROOT.parent / "shared/data/tau-logs/gpt-4o-airline.json.xz").exists():
        pytest.skip("τ-bench's logs are not beside the checkout")
    (tmp_path / "airline.json").write_bytes(text := lzma.decompress(archive.read_bytes()))
    played = list(Logs(str(tmp_path / "airline.json")).played.values())
    for ours, theirs in zip(played, json.loads(text), strict=True):
        replies = [it["content"] for it in theirs["traj"][2:] if it["role"] != "assistant"]
        assert [turn[2] for turn in ours.turns if turn[2] is not None] == replies and ours.success == theirs["reward"]


def test_predictions_and_both_baselines_are_scored_for_each_tool(bench, tmp_path):
    def record(split, thing, to, reply, reward):
        return {"messages": chat(("look", 0, thing), ("send", to, reply)), "reward": reward, "split": split}

    known = [("a mug", "desk", "Sent.", 1)] * 3 + [("a cat", "oven", "Wrong.", 0), ("a pen", "moon", "Error: far.", 1)]
    new = [
        ("a cat", "oven", "Wrong.", 0),
        ("a dog", "desk", "Wrong.", 0),
        ("a hat", "moon", "Error: far.", 1),
        known[0],
    ]
    logs = logs_of(tmp_path, [*(record("train", *it) for it in known), *(record("test", *it) for it in new)])
    trained_on, tested = ([logs.played[task] for task in logs.tasks(split)] for split in ("train", "test"))

    def always_lost(shown):
        episode = transcribe(shown, bench.prompts, logs.language)
        steps = (dataclasses.replace(it, action_prediction=Text("Wrong.", (1,))) for it in episode.steps)
        return dataclasses.replace(episode, steps=tuple(it.with_extra("lost", True) for it in steps))

    scores = LoggedScores(trained_on, logs.language).of(tested, list(map(always_lost, tested)))
    names = "exact_match", "losses_foreseen", "errors_foreseen", "false_alarms"
    assert {by: [own[name] for name in names] for by, own in scores["by_tool"]["send"].items()} == {
        "world_model": [0.5, 1, 1, 1],
        "commonest": [0.25, 0, 0, 0],
        "nearest": [0.75, 0.5, 1, 0],
    }
    assert (scores["world_model"]["calls"], scores["commonest"]["exact_match"]) == (8, 2 / 8)
