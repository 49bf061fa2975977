import json

from etils import epath
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from comap_jax.storage.metrics_log import MetricsLog


def written(folder, steps):
    log = MetricsLog(epath.Path(folder))
    for step in steps:
        log.record("step", "round_1", step, 0, {"reward": step / 8})
        log.flush()
        yield (folder / "metrics.jsonl").stat().st_ino


def test_lines_are_appended_and_a_resume_after_half_a_line_repeats_none(tmp_path):
    assert len(set(written(tmp_path, range(1, 5)))) == 1
    for path in (tmp_path / "metrics.jsonl", *tmp_path.glob("tensorboard/*")):
        path.write_bytes(path.read_bytes()[:-9])
    list(written(tmp_path, range(3, 7)))
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [
        *range(1, 7)
    ]
    plotted = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("step/reward")
    assert [(it.step, it.value) for it in plotted] == [(step, step / 8) for step in range(1, 7)]
