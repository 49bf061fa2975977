import json
import random

import pytest

from comap_jax.data import conversations
from comap_jax.errors import UserError
from tests.data.test_actions import PIECES, noise

SAID = [
    ("system", "Play."),
    ("user", "Найди 鍵.\nGo."),
    ("assistant", "look"),
    ("user", "A key."),
    ("assistant", "take"),
]
OPENAI = {"messages": [{"role": role, "content": text} for role, text in SAID]}
SHAREGPT = {
    "conversations": [
        {"from": {"user": "Human", "assistant": "GPT"}.get(role, role), "value": text} for role, text in SAID
    ]
}
PARTS = {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in SAID]}


def read(tmp_path, text):
    (tmp_path / "demos").write_bytes(text.encode() if isinstance(text, str) else text)
    return conversations.read(str(tmp_path / "demos"))


@pytest.mark.parametrize("record", [OPENAI, SHAREGPT, PARTS])
@pytest.mark.parametrize(
    "write",
    [
        lambda record: json.dumps(record) + "\n" + json.dumps(record),
        lambda record: "\ufeff\r\n" + 2 * (json.dumps(record, ensure_ascii=False) + "\r\n\r\n"),
        lambda record: json.dumps([record, record], indent=2),
    ],
)
def test_every_shape_reads_the_same(record, write, tmp_path):
    expected = ("Найди 鍵.\nGo.", [("look", "A key."), ("take", None)], True, (True, True), False, ("", ""), "Play.")
    assert [conversation[1:8] for conversation in read(tmp_path, write(record))] == [expected] * 2


@pytest.mark.parametrize(
    ("third", "message"),
    [
        ('{"messages": [', "line 3: this is not JSON"),
        ('{"text": "hello"}', 'line 3: a record needs a list of "messages"'),
        (json.dumps({"messages": OPENAI["messages"][2:]}), "line 3: message 1 is out of turn"),
        (
            json.dumps({"messages": OPENAI["messages"][:2]}),
            "line 3: a demonstration needs an observation and an action",
        ),
        (json.dumps({"messages": [{"role": "narrator", "content": ""}]}), "line 3: a message has the role 'narrator'"),
        (json.dumps({"messages": [{"role": "user", "content": None}]}), "line 3: a message holds something other"),
        (json.dumps({"messages": [{"role": "user", "content": "\ud800"}]}), "line 3: .*surrogates"),
        (json.dumps(OPENAI | {"success": "no"}), "line 3: .*true or false"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_bad_record_is_named_by_file_and_line(third, message, tmp_path):
    with pytest.raises(UserError, match=f"demos.*{message}"):
        read(tmp_path, json.dumps(OPENAI) + "\n\n" + third)


@pytest.mark.parametrize(("content", "message"), [("[]", "no conversations"), ("[]".encode("utf-16"), "not UTF-8")])
def test_a_file_with_nothing_to_read_is_refused(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def spelt(rng, system, turns, won):
    """One conversation, in a mixture of the spellings that data sets use."""
    role, content, user, player, listed = rng.choice(
        [("role", "content", "user", "assistant", "messages"), ("from", "value", "human", "gpt", "conversations")]
    )
    record = {"messages": None, "conversations": None, "id": 7, "tools": rng.choice([None, [], "[]"])}
    record |= rng.choice([{"success": won}, {"reward": float(won)}, {"label": won}, {"Resolved": str(won)}])
    messages = [{role: "system", content: system}] if rng.random() < 0.5 else []
    record |= {} if messages else {"system": system}
    for seen, thought, action, learnt in turns:
        said = rng.choice(
            [{content: action, key: thought} for key in ("reasoning_content", "reasoning", "thinking")]
            + [{content: [{"type": "thinking", "thinking": thought}, {"type": "text", "text": action}]}]
        )
        mark = rng.choice(
            [{"loss": learnt}, {"weight": int(learnt)}, {"loss_scale": 1.0 * learnt}, {"masked": not learnt}]
        )
        messages += [{role: user, content: seen}, {role: player, "tool_calls": None} | said | mark]
    return record | {listed: messages}


@pytest.mark.parametrize("seed", range(5))
def test_written_conversations_read_back_the_same_in_each_format(seed, tmp_path):
    rng, pieces = random.Random(seed), [piece for piece in PIECES if piece != "\r\n"]

    def text():
        return f"x{noise(rng, pieces)}x"

    def turn():
        return text(), " ".join(text().split()), text(), rng.random() < 0.5

    meant = [(text(), [turn() for _ in range(rng.randint(1, 4))], rng.random() < 0.5) for _ in range(40)]
    records = [spelt(rng, *it) for it in meant]
    lines = "\r\n".join(json.dumps(it, ensure_ascii=False) for it in records)
    for file in (lines, json.dumps(records, indent=1)):
        for it, (system, turns, won) in zip(read(tmp_path, file), meant, strict=True):
            actions, replies = zip(*it.turns, strict=True)
            assert (it.briefing, it.success) == (system, won)
            assert list(zip((it.opening, *replies[:-1]), it.reasoning, actions, it.learnt, strict=True)) == turns


def one(tmp_path, *said, turn=(), **record):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said or ("Hi", "go"))]
    messages[1] |= dict(turn)
    return read(tmp_path, json.dumps({"messages": messages} | record))[0]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"turn": {"train_detail": [{"train": False}]}}, "train_detail"),
        ({"function_call": {"name": "go"}}, "function_call"),
        ({"turn": {"channel": "analysis"}}, "channel"),
        ({"turn": {"content": [{"type": "text", "text": "go", "train": False}]}}, "train"),
        ({"turn": {"loss_scale": 0.5}}, "loss_scale"),
        ({"loss_mask": [0, 1]}, "loss_mask"),
        ({"sample_weight": 2}, "sample_weight"),
        ({"rejected": "stay"}, "rejected"),
        ({"images": ["a.png"]}, "images"),
        ({"reward": 0.5}, "success"),
        ({"rewards": [0, 1]}, "rewards"),
        ({"conversations": [{"from": "human", "value": "Other"}]}, "conversations"),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(given, named, tmp_path):
    with pytest.raises(UserError, match=f'line 1: .*"{named}"'):
        one(tmp_path, **given)


def test_a_records_own_fields_take_effect(tmp_path):
    assert one(tmp_path, weight=0).learnt == (False,)
    assert one(tmp_path, system="Be kind.", tools=[{"name": "tap"}]).briefing == 'Be kind.\n\nTools: [{"name": "tap"}]'
    assert one(tmp_path, "A", "b", "C", "d", rewards=[0.25, 2], success=True).endings == ((0.25, 0, 0), (2, 1, 1))
    assert one(tmp_path, rewards=[0]).endings == () and one(tmp_path, rewards=[0], done=True).endings == ((0, 1, 0),)


def test_content_is_not_taken_for_rules_or_for_a_prefix(tmp_path):
    for action in ("Sure, which order?", "ok button", "okay then go north"):
        assert one(tmp_path, "Task.", action, "Here.", "Action: go").turns[0] == (action, "Here.")
    with pytest.raises(UserError, match="may be an action"):
        one(tmp_path, "Press ok or cancel.", "ok", "Again?", "cancel")
    assert one(tmp_path, "Rules.", "OK", "Task.", "Action: go")[1::6] == ("Task.", "Rules.")
    assert [it.briefing for it in read(tmp_path, (tmp_path / "demos").read_text() * 2)] == ["", ""]
    assert one(tmp_path, "A", "b", "Observation: deck", "c", "Lift").turns[0] == ("b", "Observation: deck")
