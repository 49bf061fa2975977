import dataclasses
import subprocess
import sys

import numpy as np
import pytest

from comap_jax.data import schema, tfrecord
from comap_jax.data.episode import Episode, Step, Text
from comap_jax.data.shards import Trajectories
from comap_jax.errors import UserError

SAMPLED = Text("prend l'œuf 🥚", (151_000, 0, 2), (-0.5, -0.25, 0.0))
EPISODES = [
    Episode(
        "a/1",
        Text("Hello", (1, 2)),
        (Step(SAMPLED, draft=SAMPLED, p=0.75, revised=True), Step(Text("", (2,)), reward=1.0)),
        True,
        3,
        0.5,
    ),
    Episode("a/2", Text("Short", (7,)), (Step(Text("go", (4, 2))),)),
]


@pytest.fixture
def store(tmp_path):
    store = Trajectories(tmp_path / "trajectories")
    for index, episode in enumerate(EPISODES):
        store.write(store.path("round_1", index, 2), [episode])
    store.finish("round_1", 2)
    store.keep("test_round_1", EPISODES)
    return store


def test_episodes_come_back_as_they_were(store):
    assert list(store.episodes("round_1")) == EPISODES
    assert store.splits() == {"round_1": [1, 1], "test_round_1": [2]}


def test_tensorflow_reads_the_shards(store):
    import tensorflow_datasets as tfds

    tf = pytest.importorskip("tensorflow", reason="the oracles extra is not installed")

    records = list(tf.data.TFRecordDataset(list(map(str, store.shards("round_1")))).as_numpy_iterator())
    assert [tf.train.Example.FromString(r).features.feature["task"].bytes_list.value[0] for r in records] == [
        b"a/1",
        b"a/2",
    ]

    first, second = tfds.builder_from_directory(str(store.folder)).as_dataset(split="round_1")
    steps = first["steps"]
    assert (first["format_version"], first["success"], first["group"]) == (2, True, 3)
    assert steps["draft"]["text"][0].numpy().decode() == SAMPLED.text
    assert steps["action"]["ids"].to_list() == [list(SAMPLED.ids), [2]]
    assert steps["draft"]["log_probs"].to_list() == [list(SAMPLED.log_probs), []]
    np.testing.assert_array_equal([steps["p"], steps["reward"], steps["revised"]], [[0.75, -1], [0, 1], [1, 0]])
    assert second["steps"]["action"]["ids"].to_list() == [[4, 2]]


def test_tensorflow_is_not_needed(tmp_path):
    script = (
        "import sys\n"
        "from comap_jax.data.episode import *; from comap_jax.data.shards import Trajectories\n"
        f"store = Trajectories({str(tmp_path)!r}); store.keep('one', [Episode('task', Text(), (Step(Text()),))])\n"
        "print(next(store.episodes('one')).task, 'tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "task False"


def test_every_flipped_bit_and_every_cut_is_noticed():
    data = tfrecord.frame([b"one record"])
    flipped = (data[:i] + bytes([data[i] ^ 1 << bit]) + data[i + 1 :] for i in range(len(data)) for bit in range(8))
    for damaged in (*flipped, *(data[:i] for i in range(1, len(data)))):
        with pytest.raises(UserError, match="shard-7 is truncated or corrupt"):
            list(tfrecord.unframe(damaged, "shard-7"))


def test_a_shard_that_lost_whole_records_is_noticed(store):
    (path,) = store.shards("test_round_1")
    store.write(path, EPISODES[:1])
    with pytest.raises(UserError, match="should hold 2 episodes"):
        list(store.episodes("test_round_1"))


def test_a_failed_write_leaves_the_old_shard(store, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        store.write(store.path("round_1", 0, 2), [dataclasses.replace(EPISODES[0], task="new")])
    assert list(store.episodes("round_1")) == EPISODES
    assert len(list(store.folder.glob("*tfrecord*"))) == 3


def test_a_newer_format_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(schema, "FORMAT_VERSION", 3)
        record = schema.encode(EPISODES[0])
    with pytest.raises(UserError, match="shard has format 3"):
        schema.decode(record, "shard")


def test_a_method_keeps_its_own_data_in_a_step(tmp_path):
    step = Step(Text()).with_extra("plan", ["go", 2]).with_extra("score", 0.5)
    (store := Trajectories(tmp_path)).keep("own", [Episode("task", Text(), (step, Step(Text())))])
    first, second = next(store.episodes("own")).steps
    assert (first.extra("plan"), first.extra("score"), second.extra("plan", "none")) == (["go", 2], 0.5, "none")
    with pytest.raises(UserError, match="'odd' cannot be stored"):
        step.with_extra("odd", object())
