import fcntl
import os
import pathlib
import shutil

# Before JAX starts: the sharding tests need several devices, and the rest run on the first.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(pathlib.Path(__file__).parents[1] / ".pytest_cache" / "jax"))
# The models are tiny, so compiling takes longer than running.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Importing the official ALFWorld engine sets ALFWORLD_DATA, whether or not there are games.
GIVEN = dict(os.environ)
needs_a_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="The CPU's kernels need a C++ compiler")
CPU_KERNELS = pytest.param("cpu", marks=needs_a_compiler)


def data_folder(variable):
    if not GIVEN.get(variable):
        pytest.skip(f"{variable} is not set")
    return GIVEN[variable]


def served(name):
    """The folder of a hub model. A test that needs one skips where it cannot be had."""
    from comap_jax.errors import UserError
    from comap_jax.models import hub

    try:
        return hub.locate(name, (*hub.SMALL_FILES, *hub.WEIGHT_FILES))
    except UserError as error:
        pytest.skip(str(error))


def qwen3_template(name):
    """One of Qwen3's published chat templates, which the `trl` package holds."""
    import importlib.metadata

    try:
        return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("Qwen3's templates need `pip install --no-deps trl`")


@pytest.fixture(scope="session")
def smollm2():
    return served(SMOLLM2)


@pytest.fixture(scope="session", params=[SMOLLM2, "Qwen/Qwen3-0.6B"])
def real_model(request):
    return served(request.param)


@pytest.fixture(scope="session")
def data_dir():
    """ALFWorld's games."""
    return data_folder("ALFWORLD_DATA")


@pytest.fixture(scope="session")
def bench():
    from tests.bench import Bench

    return Bench()


@pytest.fixture(scope="session")
def gradients(bench):
    """The gradient and metrics of every term at once, compiled once for each shape of batch."""
    import functools

    import jax

    from comap_jax.objectives.objective import Objective
    from comap_jax.training.step import TrainState, gradients_of
    from tests.bench import EVERY_TERM

    compiled = jax.jit(functools.partial(gradients_of, bench.model, Objective(EVERY_TERM)))

    def compute(batch, weights=bench.weights):
        return jax.device_get(compiled(TrainState(weights, bench.teachers, {}), {}, batch, jax.random.key(0)))

    return compute


@pytest.fixture(scope="session")
def embedder():
    from comap_jax.errors import UserError
    from comap_jax.models.embedding import Embedder

    try:
        Embedder()("")
    except UserError as error:
        pytest.skip(str(error))
    return Embedder()


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` gives a folder that `make(folder)` has filled, in whichever worker asked first."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root

    def made(name, make):
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (root / f"{name}.done").exists():
                make(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return made


@pytest.fixture(scope="session")
def run(once):
    """A finished `smoke` run, which no test changes."""
    from tests.cli.running import SMOKE, comap

    return once("smoke", lambda workdir: comap("train", *SMOKE, "--workdir", workdir, fresh=True))


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


@pytest.fixture(scope="session")
def small_model(once, smollm2):
    """SmolLM2's tokenizer and layout, around two narrow layers."""

    def make(folder):
        import transformers

        sizes = {"num_hidden_layers": 2, "hidden_size": 72, "head_dim": 8, "intermediate_size": 32}
        transformers.set_seed(0)
        settings = transformers.AutoConfig.from_pretrained(smollm2, **sizes)
        transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(smollm2).save_pretrained(folder)

    return once("small_model", make)
