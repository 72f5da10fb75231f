"""The guides' commands run, and print what the guides show."""

import re
import shutil

import pytest
from transformers import GPT2Config, GPT2LMHeadModel

from tests.docs import guides
from tests.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = [page.name for page in PAGES if "```console" in page.read_text() and page.name != "tutorial.md"]


@pytest.fixture(scope="module")
def after_the_tutorial(tmp_path_factory, corpus):
    """A folder of the published model's name, with a tiny GPT-2, stands in for the hub."""
    folder = tmp_path_factory.mktemp("tutorial")
    config = GPT2Config(vocab_size=300, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder / "distilbert/distilgpt2")
    shutil.copytree(corpus / "tokenizer", folder / "distilbert/distilgpt2", dirs_exist_ok=True)
    guides.follow("tutorial.md", folder)
    return folder


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_runs_as_it_is_shown(after_the_tutorial, tmp_path, page):
    shutil.copytree(after_the_tutorial, tmp_path, dirs_exist_ok=True)
    guides.follow(page, tmp_path)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert {page.name for page in PAGES[1:]} == set(re.findall(r"docs/([\w-]+\.md)", PAGES[0].read_text()))
