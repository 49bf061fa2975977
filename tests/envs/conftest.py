import pytest

from tests.conftest import data_folder


@pytest.fixture(scope="session", params=["ALFWORLD_DATA", "ALFWORLD_LEGACY_DATA"])
def either_wording(request):
    return data_folder(request.param)


@pytest.fixture(scope="session")
def textworld():
    """TextWorld's own engine, with entities named by their ids."""
    for module in ("alfworld", "fast_downward"):
        pytest.importorskip(module, reason="the alfworld extra is not installed")
    from textworld import EnvInfos
    from textworld.envs import PddlEnv

    return PddlEnv(EnvInfos(admissible_commands=True, won=True))
