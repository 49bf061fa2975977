"""A hub and a bucket on loopback that are busy, silent or gone."""

import http.server
import json
import threading
import types

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from comap_jax.cli.main import main
from comap_jax.envs.worker import Call, Slots
from comap_jax.errors import PassingFault, UserError
from comap_jax.models import hub
from tests.cli.running import comap, free_port, local_bucket

COMMIT, SILENCE = "a" * 40, 0


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers as `fault(path)` says. With None, it is a hub whose every model is one empty config.json."""

    def do_GET(self):
        if (status := self.server.fault(self.path)) == SILENCE:
            return self.server.closing.wait()
        tree = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
        model = {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
        body = json.dumps(tree if "/tree/" in self.path else model if "/api/" in self.path else {}).encode()
        self.send_response(status or 200)
        for name, value in {"Content-Length": len(body), "ETag": '"b"', "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, value)
        self.end_headers()
        return self.command == "GET" and self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.closing = f"http://127.0.0.1:{server.server_port}", threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def waits(server, monkeypatch, tmp_path):
    """Makes the server the hub, and notes how long the client would wait between tries."""
    waits, files = [], server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": files, "HF_HUB_CACHE": str(tmp_path / "hub")}
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(_http, "time", types.SimpleNamespace(sleep=waits.append))
    monkeypatch.setattr(hub, "_download", hub._download.__wrapped__)
    return waits


def test_a_hub_that_is_busy_for_a_while_is_waited_for_unless_the_model_is_at_hand(server, waits):
    faults = iter([503, 429, 502])
    server.fault = lambda path: next(faults, None) if "some/model" in path else None
    assert ((folder := hub.locate("some/model")) / "config.json").read_text() == "{}"
    assert waits == [1, 2, 4]
    server.fault = lambda path: 503
    assert (hub.locate("some/model"), len(waits)) == (folder, 3)


@pytest.mark.parametrize(
    ("fault", "where", "status"),
    [(503, "/", 75), (429, "/", 75), (SILENCE, "/", 75), (500, "/resolve/", 75), (404, "/", 2), (401, "/", 2)],
)
def test_a_hub_that_stays_busy_is_no_mistake(server, waits, monkeypatch, tmp_path, capsys, fault, where, status):
    server.fault = lambda path: fault if where in path else None
    if fault == SILENCE:
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.02)
    model = ["--config", "smoke", "--set", "Model.pretrained = 'some/model'"]
    assert main(["selfcheck", *model, "--workdir", str(tmp_path / "run")]) == status
    assert len(waits) == (5 if status == 75 else 0)
    assert ("the same command resumes" if status == 75 else "Check the name") in capsys.readouterr().err


def test_a_hub_out_of_reach_may_come_back_even_for_a_worker_but_offline_mode_is_a_choice(waits, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert type(Slots(lambda: hub.locate("some/model")).run(Call(0, print))) is PassingFault
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        hub.locate("some/model")


IN_A_BUCKET = """
import asyncio, types, gcsfs.retry, tensorstore
from comap_jax.cli.main import main
from comap_jax.errors import passing_fault
from comap_jax.storage.checkpoints import Checkpoints

gcsfs.retry.asyncio = types.SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0))
for command in ("train", "selfcheck"):
    print(main([command, "--config", "smoke", "--workdir", "gs://runs/always-503"]))
print(main(["train", "--workdir", "gs://runs/always-429"]))
print(main(["train", "--config", "smoke", "--set", sys.argv[1], "--workdir", sys.argv[2]]))

def read(status):
    retries = {"gcs_request_retries": {"max_retries": 1, "initial_delay": "1ms"}}
    tensorstore.KvStore.open({"driver": "gcs", "bucket": "runs", "context": retries}).result()[f"always-{status}"]

for attempt in (lambda: Checkpoints("gs://runs/always-502").has("round_0"), lambda: read(503), lambda: read(403)):
    try:
        attempt()
    except Exception as error:
        print(bool(passing_fault(error)))
"""


@pytest.mark.slow
def test_a_bucket_that_stays_busy_is_no_mistake(server, tmp_path):
    asked = []
    server.fault = lambda path: asked.append(path) or int((path.partition("always-")[2] or "404")[:3])
    variables = local_bucket(server.server_port, tmp_path)
    demonstrations = "Warmup.demonstrations_from = 'gs://runs/always-502.jsonl'"
    printed = comap(demonstrations, tmp_path / "run", script=IN_A_BUCKET, environment=variables, fresh=True)
    assert printed.split() == ["75"] * 4 + ["True", "True", "False"]
    assert asked.count(next(path for path in asked if "always-503" in path)) > 1
