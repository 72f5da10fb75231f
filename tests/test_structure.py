"""The rules that keep the source's parts apart."""

import ast
import re

import pytest

from scripts import private_names
from tests.runs import ROOT


@pytest.fixture(scope="module")
def megatrons():
    return private_names.megatrons_private_names()


@pytest.mark.parametrize(
    "source",
    [
        "from megatron.training.global_vars import _GLOBAL_ARGS",
        "from megatron.training import global_vars\nglobal_vars._GLOBAL_ARGS",
        "from megatron.training import training\ntraining.train_step = None",
        "import megatron.core.utils as utils\nsetattr(utils, 'unwrap_model', None)",
        "from megatron.core import utils\npatch.object(utils, 'unwrap_model', None)",
        "patch('megatron.core.utils.unwrap_model')",
        "def scale(rope):\n    return rope._apply_scaling(1)",
        "def scale(rope):\n    return getattr(rope, '_apply_scaling')",
    ],
)
def test_the_lint_finds_a_patch_or_a_private_name(megatrons, source):
    assert list(private_names.findings(source, megatrons))


def test_the_lint_lets_public_names_and_our_own_pass(megatrons):
    source = """
from megatron.training import get_args
import os

get_args().seed = 1
os._exit(0)

class Ours:
    def _apply_scaling(self, other):
        return other._apply_scaling(self._forward_impl)
"""
    assert not list(private_names.findings(source, megatrons))


def test_no_private_name_is_imported_from_a_library():
    """Those come and go between the versions that setup.py allows. torch has no public name for a few things."""
    found = []
    for file in (file for folder in ("engine", "providers") for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                found += [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
    allowed = ("pretrain_engine.", "megatron.", "torch.")  # Megatron's version is fixed
    assert not [name for name in found if re.search(r"\._(?!_)", name) and not name.startswith(allowed)]


def test_nothing_outside_its_folder_names_gspo():
    """But for the package's exports."""
    files = [file for folder in ("engine", "providers") for file in (ROOT / folder).rglob("*.py")]
    naming = {
        str(file.relative_to(ROOT))
        for file in files
        if "gspo" not in file.parts and re.search("gspo", file.read_text(), re.IGNORECASE)
    }
    assert naming == {"engine/__init__.py"}
