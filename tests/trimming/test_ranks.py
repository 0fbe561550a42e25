"""Ranks trim alike, whatever their batches, and get the results of ranks that do not trim."""

import torch

from tests import ranks


def test_ranks_share_their_verdicts_and_keep_their_results():
    results = ranks.results_of(2, "-m", "tests.trimming.on_ranks", timeout=100)
    allowed = {}
    for name, (first, second) in results.items():
        assert first["verdicts"] == second["verdicts"]
        for own in (first, second):
            torch.testing.assert_close(own["trimmed"], own["plain"], atol=1e-4, rtol=1e-4)
        allowed[name] = {
            (v["padding"], v["shift"])
            for f, v in first["verdicts"]["loss"].items()
            if "'none'" not in f
        }
    assert allowed == {
        "ddp": {(True, 1)},
        "fsdp": {(True, 1)},
        "left": {(False, 1)},
        "contrastive": {(True, None)},
    }
