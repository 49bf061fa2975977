"""The oracle is the authors' recorded runs, in `data_example`. Their replies stand in for the official cache."""

import http.server
import itertools
import json
import os
import threading
from pathlib import Path

import pytest

from comap_jax import envs
from comap_jax.envs.stabletoolbench.language import answering
from comap_jax.errors import UserError

RAIN = 'is_id_for_get_3_day_rain({"is_from": "Oslo"})'


class Scripted:
    def __init__(self, *replies):
        self.replies, self.heard = list(replies), []

    def reply(self, messages, seed=0):
        self.heard.append(messages[-1]["content"])
        return self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]


def make(data_dir, **options):
    models = {"judge": Scripted("Solved"), "simulator": Scripted('{"ok": 1}')}
    return envs.make("stabletoolbench", data_dir=data_dir, **models | options)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def query(number, text):
    place = {"name": "From", "type": "STRING", "description": "A town.", "default": "Oslo"}
    api = {"category_name": "News, Media", "tool_name": "3-Day Rain!", "api_name": "ID", "api_description": "Rain."}
    api |= {"required_parameters": [place], "optional_parameters": [], "template_response": {"mm": "int"}}
    return {"query_id": number, "query": text, "api_list": [api], "relevant APIs": [["3-Day Rain!", "ID"]]}


@pytest.fixture
def started(tmp_path):
    """Starts a made-up query."""
    write(tmp_path / "solvable_queries/test_instruction/G1_tool.json", [query(1, "Will it rain?")])

    def start(**options):
        env = make(tmp_path, **options)
        env.reset("G1_tool/1")
        return env

    return start


@pytest.fixture(scope="module")
def data():
    if not os.environ.get("STABLETOOLBENCH_DATA"):
        pytest.skip("STABLETOOLBENCH_DATA is not set")
    return Path(os.environ["STABLETOOLBENCH_DATA"])


@pytest.fixture
def server(monkeypatch):
    """It gives the replies in its `script` in turn, where None is silence, and keeps its `requests`."""
    monkeypatch.setenv("TOOLBENCH_KEY", "sesame")
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            mock.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if (reply := mock.script.pop(0)) is None:
                finished.wait()
                return
            self.send_response(reply[0])
            self.end_headers()
            self.wfile.write(reply[1].encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.script, mock.requests, mock.url = [], [], f"http://127.0.0.1:{mock.server_port}/virtual"
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        finished.set()
        mock.shutdown()


def test_the_protocol_is_kept(data):
    envs.check(make(data), tasks=5)


def test_the_splits_are_the_official_groups_and_a_division_of_them(data):
    env, everything = make(data), set()
    for path in (data / "solvable_queries/test_query_ids").glob("*.json"):
        assert set(env.tasks(path.stem)) == {f"{path.stem}/{number}" for number in json.loads(path.read_text())}
        everything |= set(env.tasks(path.stem))
    assert {*env.tasks("train"), *env.tasks("test")} == everything and len(everything) == 765
    train, test = (
        {env.reset(task).text.partition("\nFunctions:")[0] for task in env.tasks(s)} for s in ("train", "test")
    )
    assert not train & test


@pytest.mark.parametrize("number", [588, 608, 1073])
def test_a_recorded_run_has_the_same_functions_and_replies(data, tmp_path, number):
    run = json.loads((data / f"data_example/answer/virtual_chatgpt_cot/G1_instruction/{number}_CoT@1.json").read_text())
    entries = json.loads((data / "solvable_queries/test_instruction/G1_instruction.json").read_text())
    category = next(entry for entry in entries if entry["query_id"] == number)["api_list"][0]["category_name"]
    chain, files, replies = run["trys"][0]["chain"], {}, {}
    for name, given in itertools.pairwise(chain):
        if name["node_type"] == "Action" and name["description"] != "Finish" and given["observation"].endswith("}"):
            api, _, tool = name["description"].rpartition("_for_")
            cached = files.setdefault(tmp_path / category / f"{tool}_for_{category}" / f"{api}.json", {})
            cached[str(json.loads(given["description"]))] = json.loads(given["observation"])
            replies[f"{name['description']}({given['description']})"] = given["observation"]
    for path, cached in files.items():
        write(path, cached)

    env = make(data, cache_dir=tmp_path)
    lines = env.reset(f"G1_instruction/{number}").text.partition("\nFunctions:\n")[2].splitlines()
    ours = {line[2:].partition(":")[0]: list(json.loads(line.partition(" Arguments: ")[2])) for line in lines}
    theirs = {it["name"]: list(it["parameters"]["properties"]) for it in run["answer_generation"]["function"][:-1]}
    # The authors read their schemas from another folder, in which one API lacks its optional parameter.
    assert ours.keys() == theirs.keys() and all(ours[name] == listed for name, listed in theirs.items() if listed)
    assert replies and {action: env.step(action).text for action in replies} == replies


def test_the_expert_answers_every_query_in_time_without_a_refusal(data):
    env = make(data)
    for task in (*env.tasks("train"), *env.tasks("test")):
        seen = [env.reset(task), env.step("nonsense")]
        while not seen[-1].done:
            seen.append(env.step(env.expert()))
            assert not env.language.refuses(seen[-1].text) and len(seen) <= env.step_limit, task
        assert seen[-1].success and len(seen) > 3, task


def test_a_miss_is_simulated_once_with_the_cache_as_examples(started, tmp_path):
    cached = {"{'is_from': 'Rome'}": {"error": "", "response": "dry"}}
    path = write(tmp_path / "server/tool_response_cache/News_Media/get_3_day_rain_for_News_Media/is_id.json", cached)
    env = started(simulator=(model := Scripted('```json\n{"mm": 4}\n```', "Wet.")))
    assert env.step(RAIN.replace("Oslo", "Rome")).text == '{"error": "", "response": "dry"}' and not model.heard
    assert env.step(RAIN).text == env.step(RAIN).text == '{"error": "", "response": {"mm": 4}}'
    assert all(part in model.heard[0] for part in ("Rain.", "Rome", "dry", "Oslo", '{"mm": "int"}'))
    assert env.step(RAIN.replace("Oslo", "Bern")).text == '{"error": "", "response": "Wet."}'
    assert json.loads(path.read_text()) == cached


def test_templates_can_stand_in_and_long_replies_are_cut(started):
    assert started(use_templates=True).step(RAIN).text == '{"error": "", "response": {"mm": "int"}}'
    text = started(simulator=Scripted("x" * 2000)).step(RAIN).text
    assert (len(text), text[-4:]) == (1027, "x...")


def test_a_body_gives_the_same_facts_however_it_is_spelt(started):
    facts = started().language.facts
    for body in ({"town": "Oslo", "mm": 4}, '{"town": "Oslo", "mm": 4}', "{'town': 'Oslo', 'mm': 4}"):
        assert facts(frozenset(), json.dumps({"error": "", "response": body})) == {"town: oslo", "mm: 4"}


def test_refusals_and_empty_answers_need_no_model(started):
    model = Scripted("Solved")
    env, known = started(judge=model, simulator=model), frozenset({"a"})
    for action in ("rain", "rain()", "Finish()", 'Finish({"return_type": "give_answer"})'):
        seen = env.step(action)
        assert env.language.refuses(seen.text) and env.language.facts(known, seen.text) == known and not seen.done
    saved = env.snapshot()
    for action in ('Finish({"return_type": "give_up_and_restart"})', answering(" ")):
        env.restore(saved)
        assert [(seen.done, seen.reward) for seen in map(env.step, (action, answering("Yes")))] == [(True, 0)] * 2
    assert not model.heard


@pytest.mark.parametrize(
    ("verdicts", "reward"),
    [
        (["**Solved**."], 1),
        (["Unsolved"], 0),
        (["It is not solved."], 0),
        (["It isn't fully solved."], 0),
        (["Solved, Unsolved or Unsure? Unsolved"], 0),
        (["Unsure", "Solved"], 1),
        (["Unsure", "unsure"], 0.5),
    ],
)
def test_only_an_unsure_judge_sees_the_calls(started, verdicts, reward):
    env = started(judge=(judge := Scripted(*verdicts)))
    env.step(RAIN)
    seen = env.step(answering("It will."))
    assert (seen.reward, seen.success, seen.done) == (reward, reward == 1, True)
    assert [RAIN in case for case in judge.heard] == [False, True][: len(verdicts)]
    assert all("Will it rain?" in case and "It will." in case for case in judge.heard)


def test_no_verdict_scores_nothing_and_warns(started):
    with pytest.warns(UserWarning, match="no verdict"):
        assert started(judge=Scripted("Resolved to rain")).step(answering("It will.")).reward == 0


def test_a_server_is_asked_in_its_own_terms_once(started, server):
    server.script = [(200, '{"error":"","response":"wet"}')]
    env = started(server=server.url, simulator=None)
    assert env.step(RAIN).text == env.step(RAIN).text == '{"error": "", "response": "wet"}'
    call = {"category": "News_Media", "tool_name": "get_3_day_rain", "api_name": "is_id"}
    assert server.requests == [
        call | {"tool_input": '{"is_from": "Oslo"}', "strip": "truncate", "toolbench_key": "sesame"}
    ]


@pytest.mark.parametrize(
    ("reply", "error"),
    [(None, ConnectionError), ((500, ""), ConnectionError), ((404, ""), UserError), ((200, "<html>"), UserError)],
)
def test_a_servers_fault_is_no_observation(started, server, reply, error):
    server.script = [reply]
    with pytest.raises(error, match=server.url):
        started(server=server.url, server_timeout=30 if reply else 0.2).step(RAIN)


def test_training_queries_leave_every_official_one_for_testing(started, tmp_path):
    env = started(train_queries=write(tmp_path / "more.json", [query(1, "Is it wet?"), query(2, "Will it rain?")]))
    assert (env.tasks("train"), env.tasks("test")) == (("train/1",), ("G1_tool/1",))
    assert env.reset("train/1").text.startswith("Is it wet?")


def test_mistakes_are_named(started, server, tmp_path):
    write(tmp_path / "cache/News_Media/get_3_day_rain_for_News_Media/is_id.json", 7)
    for mistake, cause in (
        (lambda: make(tmp_path / "absent"), "STABLETOOLBENCH_DATA.*git clone"),
        (lambda: started(judge=None), "Env.judge = "),
        (lambda: started(simulator=None), "Env.simulator = "),
        (lambda: started(cache_dir=tmp_path / "absent"), "hf download"),
        (lambda: started(cache_dir=tmp_path / "cache").step(RAIN), "is_id.json is damaged"),
        (lambda: started(cache_dir=tmp_path, server=server.url), "not both"),
        (lambda: started(server="virtual"), "must be an address"),
        (lambda: started(server=server.url, server_timeout=0), "server_timeout"),
        (lambda: started(reply_length=0), "reply_length"),
        (lambda: started(train_queries=write(tmp_path / "bad.json", [{}])), "bad.json"),
        (lambda: started().tasks("valid"), "train, test, G1_tool"),
        (lambda: started().reset("G1_tool/2"), "no task 'G1_tool/2'"),
    ):
        with pytest.raises(UserError, match=cause):
            mistake()


def test_two_training_queries_with_one_id_are_refused(started, tmp_path):
    write(tmp_path / "mine.json", [query(7, "Is it warm?"), query(7, "Is it cold?")])
    with pytest.raises(UserError, match="query_id 7"):
        started(train_queries=str(tmp_path / "mine.json"))
