import json
import os

import pytest

from tests.models.kinds import KINDS
from tests.runs import ROOT, python


@pytest.mark.slow
def test_each_kind_of_layer_builds_for_an_h100_as_one_graph_a_pass():
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    done = python("-m", "tests.models.layers_for_hopper", *KINDS, env=variables, timeout=580)
    assert done.returncode == 0, done.stderr
    built = json.loads(done.stdout)
    assert {kind: len(graphs) for kind, graphs in built.items()} == {kind: 2 * n for kind, (_, n) in KINDS.items()}
    for kind, graphs in built.items():
        for cubins in graphs:
            assert cubins and all(architecture == "sm90" and size > 1000 for architecture, size in cubins), kind
