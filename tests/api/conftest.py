import pytest

from tests.api.notebooks import SMALL_LORA, execute


@pytest.fixture(scope="session")
def lora_run(once, small_model):
    """The workdir of the LoRA notebook."""
    settings = {"MODEL": str(small_model), "BINDINGS": SMALL_LORA}
    return once("lora", lambda workdir: (workdir / "printed").write_text(execute("lora", workdir, **settings)))
