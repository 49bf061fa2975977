import json

import pyarrow.parquet
import pytest

from comap_jax.cli.main import main
from comap_jax.envs.protocol import Language
from comap_jax.errors import UserError
from comap_jax.rollout.demonstrations import read_demonstrations

TRACK, REFUND = ("track", {"parcel": "Action: 44\n17"}), ("refund-order", {"euros": 9})
TURNS = [
    ('track({"parcel": "Action: 44\\n17"})', "In Leeds."),
    ('refund-order({"euros": 9})', "Paid."),
    ("All done.", None),
]
ASKED, ANSWERED = {"role": "user", "content": "Help."}, {"role": "assistant", "content": "All done."}


def called(*calls, spell=json.dumps, **fields):
    listed = [{"id": name, "function": {"name": name, "arguments": spell(arguments)}} for name, arguments in calls]
    return {"role": "assistant", "content": None, "tool_calls": listed} | fields


def result(call):
    return {"role": "tool", "tool_call_id": call[0], "content": "In Leeds." if call is TRACK else "Paid."}


def sharegpt(call):
    written = json.dumps({"name": call[0], "arguments": call[1]})
    return [{"from": "function_call", "value": written}, {"from": "observation", "value": result(call)["content"]}]


def older(call):
    (function,) = (it["function"] for it in called(call)["tool_calls"])
    return [{"role": "assistant", "function_call": function}, {"role": "function", "content": result(call)["content"]}]


def read(tmp_path, messages, parquet=False):
    record, path = {"messages": messages}, tmp_path / "logs"
    if parquet:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    else:
        path.write_text(json.dumps(record))
    (shown,) = read_demonstrations(str(path), Language())
    return shown


@pytest.mark.parametrize("parquet", [False, True])
@pytest.mark.parametrize(
    "between",
    [
        [called(TRACK), result(TRACK), called(REFUND), result(REFUND)],
        [called(TRACK, REFUND), result(REFUND), result(TRACK)],
        [called(TRACK, REFUND, spell=dict), result(TRACK), result(REFUND)],
        [*sharegpt(TRACK), *sharegpt(REFUND)],
        [*older(TRACK), *older(REFUND)],
    ],
    ids=["one by one", "together, answered out of order", "arguments as objects", "ShareGPT", "function_call"],
)
def test_each_call_is_an_action_and_its_own_result_the_reply(between, parquet, tmp_path):
    assert [turn[1:3] for turn in read(tmp_path, [ASKED, *between, ANSWERED], parquet).turns] == TURNS


def test_text_beside_calls_is_the_first_ones_thought_and_a_mark_holds_for_all(tmp_path):
    both = called(TRACK, REFUND, content="I will look.", reasoning_content="Late.", weight=0)
    shown = read(tmp_path, [ASKED, both, result(TRACK), result(REFUND), ANSWERED])
    assert shown.thoughts == ("Late. I will look.", "", "")
    assert [taught for taught, *_ in shown.turns] == [None, None, "All done."]


def test_a_last_call_needs_no_result(tmp_path):
    assert [turn[1:3] for turn in read(tmp_path, [ASKED, called(TRACK)]).turns] == [(TURNS[0][0], None)]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([called(TRACK, REFUND), result(TRACK), ANSWERED], "message 2 has 2 call"),
        ([called(TRACK), ASKED, ANSWERED], "a result of its own"),
        ([called(TRACK), result(REFUND)], "the id of its call, 'track'"),
        ([called(TRACK), result(TRACK), result(TRACK)], "message 4 is out of turn"),
        ([called(TRACK, spell=str), result(TRACK)], "arguments that are a JSON object"),
        ([{"from": "function_call", "value": "track it"}], "needs a name"),
        ([{"role": "assistant", "tool_calls": [{"function": "track"}]}], "needs a name"),
        ([{"from": "function_call", "value": "[]"}], "needs a name"),
    ],
)
def test_a_call_that_cannot_be_paired_or_read_is_refused(messages, cause, tmp_path):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        read(tmp_path, [ASKED, *messages])


def test_a_damaged_table_is_named(tmp_path):
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(UserError, match=r"Cannot read .*cut\.parquet"):
        read_demonstrations(str(tmp_path / "cut.parquet"), Language())


def test_logs_of_another_game_are_not_scored_on_the_default_one(tmp_path, capsys):
    read(tmp_path, [ASKED, called(TRACK), result(TRACK), ANSWERED])
    logs = f"--set=Warmup.demonstrations_from = '{tmp_path / 'logs'}'"
    assert main(["train", "--config", "smoke", logs, "--workdir", str(tmp_path / "run")]) == 2
    assert "Env.name" in capsys.readouterr().err and not (tmp_path / "run").exists()
