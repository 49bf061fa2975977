"""A run's tokenizer: learnt from demonstrations if the model has none, and kept in the workdir."""

import pathlib
import tempfile

from etils import epath

from comap_jax.files import write_atomically
from comap_jax.models.tokenizer import Tokenizer
from comap_jax.models.vocabulary import train_tokenizer
from comap_jax.training.arena import Arena

_SAMPLE_EPISODES = 1024
_LAST_FILE = "tokenizer.json"


def learn_tokenizer(arena: Arena) -> Tokenizer:
    experiment, language = arena.experiment, arena.env.language
    tasks = arena.tasks(experiment.env.train_split)[: min(_SAMPLE_EPISODES, experiment.warmup.demonstrations)]
    jobs = [arena.demonstration(task, task, experiment.warmup.mistake_rate) for task in tasks]
    texts = [text.replace("{instructions}", language.instructions) for text in experiment.prompting.phrases().values()]
    for demonstration in arena.scheduler().run(jobs):
        texts.append(language.opening(demonstration.opening))
        texts += (text.strip() for _, action, observation, _ in demonstration.turns for text in (action, observation))
    return train_tokenizer(texts)


def save_tokenizer(tokenizer: Tokenizer, folder: epath.Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.wrapped.save_pretrained(scratch)
        for path in sorted(pathlib.Path(scratch).iterdir(), key=lambda path: path.name == _LAST_FILE):
            write_atomically(folder / path.name, path.read_bytes())


def saved_tokenizer(folder: epath.Path) -> Tokenizer | None:
    if not (folder / _LAST_FILE).exists():
        return None
    # transformers reads local folders only.
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            pathlib.Path(scratch, path.name).write_bytes(path.read_bytes())
        return Tokenizer.load(pathlib.Path(scratch))
