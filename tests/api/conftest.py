import pytest

from tests.api.notebooks import SHORT, execute


@pytest.fixture(scope="session")
def lora_run(once, small_model, data_dir):
    """The workdir of the ALFWorld notebook."""
    smaller = ["Warmup.learning_rate = 3e-2", "Prompting.prediction_tokens = 8", "Prompting.context_length = 384"]
    settings = {"MODEL": str(small_model), "BINDINGS": [*SHORT, *smaller, "Packing.row_length = 384"]}
    return once("lora", lambda workdir: (workdir / "printed").write_text(execute("alfworld_lora", workdir, **settings)))
