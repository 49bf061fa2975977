"""The manual is true of the code."""

import re

from benchmarks import tables
from comap_jax.cli.arguments import build_parser
from comap_jax.experiment import configuration
from tests.manual import PAGES, ROOT, commands


def test_the_results_page_is_that_of_the_result_files():
    assert tables.PAGE.read_text() == tables.page()


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", text)):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), (page, target)
            headings = re.findall(r"^#+ (.+)", PAGES.get(path, ""), re.MULTILINE)
            assert anchor in {"", *(re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings)}, page


def test_every_command_parses_and_its_configs_load():
    assert len(commands()) > 12
    assert len([words for words in commands() if {"runs/quickstart", "exported"} & set(words)]) > 4
    for arguments in map(build_parser().parse_args, commands()):
        if getattr(arguments, "config", None):
            configuration.load(
                [str(ROOT / "examples" / it) if it == "own_agent.gin" else it for it in arguments.config], arguments.set
            )
