import pytest

from tests.runs import ROOT, python


@pytest.mark.slow
def test_contenders_take_turns_and_are_compared():
    """Without the compiled one, which takes a minute to build."""
    names = ["engine", "stock Megatron", "transformers"]
    done = python("-m", "benchmarks.step_time", "--shape", "tiny", "--rounds", 2, "--only", *names, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    rows = done.stdout.splitlines()[3:6]
    assert [row[:24].strip() for row in rows] == names
    assert [(row.endswith("GiB"), "x " in row) for row in rows] == [(True, False), (True, True), (True, True)]
    assert all(
        words in done.stdout for words in ("of the GEMM rate", "times the fastest peer", "of transformers' memory")
    )
