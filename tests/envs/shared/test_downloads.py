import hashlib
import http.server
import io
import subprocess
import sys
import threading
import zipfile

import pytest

from comap_jax.envs.alfworld.folder import Folder
from comap_jax.envs.shared import downloads
from comap_jax.errors import UserError

OFFICIAL_COUNTS = downloads._COUNTS
GAMES = {f"json_2.1.1/{split}/a/a/game.tw-pddl": '{"solvable": true}' for split in OFFICIAL_COUNTS}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


WHOLE = zipped(GAMES)


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Stands in for the official source, with one game a split. Like GitHub, it redirects to the file."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            if self.path == "/official.zip":
                self.send_response(302)
                self.send_header("Location", "/copy.zip")
                self.end_headers()
            elif self.path == "/copy.zip":
                server.meanwhile()
                self.send_response(200)
                self.end_headers()
                self.wfile.write(server.content)
            else:
                self.send_error(404)

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.url, server.content, server.requests = f"http://127.0.0.1:{server.server_port}", WHOLE, 0
    server.meanwhile = lambda: None
    monkeypatch.setattr(downloads, "_URL", f"{server.url}/official.zip")
    monkeypatch.setattr(downloads, "_SHA256", hashlib.sha256(WHOLE).hexdigest())
    monkeypatch.setattr(downloads, "_COUNTS", dict.fromkeys(OFFICIAL_COUNTS, 1))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def test_the_environment_reads_what_is_fetched_and_it_is_fetched_once(server, tmp_path):
    folder = downloads.fetch("alfworld", str(tmp_path / "new/games"))
    assert Folder(folder).tasks("valid_unseen") == ("valid_unseen/a/a",)
    assert [path.name for path in folder.iterdir()] == ["json_2.1.1"]
    for again in (folder, folder / "json_2.1.1"):
        assert downloads.fetch("alfworld", str(again)) == again
    assert server.requests == 2


def test_the_default_folder_is_alfworlds_own(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path / "named"))
    assert downloads.fetch("alfworld") == tmp_path / "named"
    monkeypatch.delenv("ALFWORLD_DATA")
    assert downloads.fetch("alfworld") == tmp_path / ".cache/alfworld"


def test_only_the_official_source_must_have_the_official_digest(server, tmp_path):
    server.content = zipped(GAMES | {"README": "repacked"})
    with pytest.raises(UserError, match="SHA-256"):
        downloads.fetch("alfworld", str(tmp_path))
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "copy.zip").write_bytes(server.content)
    for folder, source in (("a", f"{server.url}/copy.zip"), ("b", str(tmp_path / "copy.zip"))):
        assert Folder(downloads.fetch("alfworld", str(tmp_path / folder), source)).tasks("train")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"<html>Sign in</html>", "no zip", id="page"),
        pytest.param(WHOLE[: len(WHOLE) // 2], "cut short", id="half"),
        pytest.param(WHOLE.replace(b"true", b"TRUE"), "CRC", id="flipped"),
        pytest.param(zipped(dict(list(GAMES.items())[1:])), "0 of 1 train/", id="incomplete"),
        pytest.param(zipped(GAMES | {"json_2.1.1/../../stray": ""}), "outside its folder", id="stray"),
    ],
)
def test_a_bad_archive_leaves_nothing_behind(server, tmp_path, content, cause):
    server.content = content
    with pytest.raises(UserError, match=cause):
        downloads.fetch("alfworld", str(tmp_path), f"{server.url}/copy.zip")
    assert list(tmp_path.iterdir()) == []


def test_losing_a_race_is_no_error(server, tmp_path):
    server.meanwhile = lambda: zipfile.ZipFile(io.BytesIO(WHOLE)).extractall(tmp_path)
    assert Folder(downloads.fetch("alfworld", str(tmp_path))).tasks("train")


def test_mistakes_are_named_and_the_users_files_are_left_alone(server, tmp_path):
    with pytest.raises(UserError, match="Choose from: alfworld"):
        downloads.fetch("alfred")
    with pytest.raises(UserError, match="404"):
        downloads.fetch("alfworld", str(tmp_path), f"{server.url}/typo.zip")
    notes = tmp_path / "json_2.1.1/notes"
    notes.parent.mkdir()
    notes.write_text("mine")
    with pytest.raises(UserError, match="incomplete"):
        downloads.fetch("alfworld", str(tmp_path))
    with pytest.raises(UserError, match="Cannot write"):
        downloads.fetch("alfworld", str(notes))
    assert notes.read_text() == "mine"


def test_the_real_games_count_as_complete(data_dir, monkeypatch):
    monkeypatch.setattr(downloads, "_COUNTS", OFFICIAL_COUNTS)
    assert downloads._missing(Folder(data_dir).root) == ""


def test_it_imports_neither_jax_nor_the_benchmark():
    code = "import sys, comap_jax.envs.shared.downloads; sys.exit(bool({'jax', 'alfworld'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
