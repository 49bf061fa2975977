import dataclasses
import random

import pytest

import comap_jax
from comap_jax import envs
from comap_jax.errors import UserError
from examples import guessing
from examples.guessing import Guessing
from tests.conftest import data_folder


def test_the_packaged_games_and_the_tutorials_keep_the_contract():
    envs.check(envs.make("household", slip=0.2))
    envs.check(envs.make("examples.guessing:Guessing", largest=4))


def test_alfworld_keeps_it():
    envs.check(envs.make("alfworld", data_dir=data_folder("ALFWORLD_DATA")), ["valid_seen", "valid_unseen"])


def changed(**fields):
    return lambda self, action: dataclasses.replace(Guessing.step(self, action), **fields)


def counting(self, *_):
    self.count = getattr(self, "count", 0) + 1
    return f"guess {self.count}"


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"tasks": lambda self, split: ["a", "b"]}, "'a' is in 'train' too"),
        ({"tasks": lambda self, split: [1, 2]}, "one string or more"),
        ({"tasks": lambda self, split: [str(random.random())]}, "differ from call to call"),
        ({"reset": lambda self, task: "Hello."}, "gave a str, not an Observation"),
        ({"reset": lambda self, task: envs.Observation("Over.", done=True)}, "over before it begins"),
        (
            {"step": lambda self, action: envs.Observation(str(int(action.split()[1])))},
            r"step\(.* in .train/\d+. raised \w+Error",
        ),
        ({"step": changed(reward=float("nan"))}, "finite"),
        ({"step": changed(reward=-1e39)}, "too large for float32"),
        ({"step": changed(reward=10**400)}, "too large for float32"),
        ({"step": changed(done="False")}, "True or False"),
        ({"step": changed(success=True, done=False)}, "success needs done"),
        ({"step": lambda self, action: envs.Observation(counting(self))}, "the same actions gave"),
        ({"expert": counting}, "asking again"),
        (
            {
                "step": lambda self, action: envs.Observation(counting(self)),
                "snapshot": lambda self: None,
                "restore": lambda self, saved: None,
            },
            "once restored",
        ),
    ],
)
def test_each_departure_is_named(methods, message):
    with pytest.raises(UserError, match=message):
        envs.check(type("Broken", (Guessing,), methods)())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("guessing", {}, "'module:Class'"),
        ("nowhere:Game", {}, "No module named 'nowhere'"),
        ("examples.guessing:Game", {}, "has no attribute 'Game'"),
        ("examples.guessing:Hints", {}, "Subclass"),
        ("examples.guessing:Guessing", {"size": 3}, "no option 'size'. Its options are: largest"),
        ("gymnasium", {}, "missing a required argument: 'id'"),
    ],
)
def test_a_wrong_name_or_option_is_explained(name, options, message):
    with pytest.raises(UserError, match=message):
        envs.make(name, **options)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"tasks": lambda self, split: "one"}, "tasks.*list of strings"),
        ({"reset": lambda self, task: "Hello."}, "reset.*str"),
        ({"step": lambda self, action: ("Hello.", 0.0, False, {})}, "step.*tuple"),
        ({"expert": lambda self: ["guess 1"]}, "expert must return a string"),
    ],
)
def test_a_wrong_type_is_named_before_anything_is_trained(methods, message, tmp_path, monkeypatch):
    monkeypatch.setattr(guessing, "Broken", type("Broken", (Guessing,), methods), raising=False)
    settings = ["Env.name = 'examples.guessing:Broken'", "Env.workers = 0"]
    with pytest.raises(UserError, match=message):
        comap_jax.train("smoke", workdir=tmp_path / "run", bindings=settings)
    assert not (tmp_path / "run" / "checkpoints").exists()
