"""All ranks agree on where a run starts, whatever `resume` says."""

from pathlib import Path

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.checkpoints.parts import flip, run
from tests.ranks import error_of, rank, results_of, run_scenarios


def start_of(out_dir, resume, epochs):
    """Return the iteration at which a run begins, or its error."""
    seen = []
    note = ppx.make_extension(trigger=ppx.triggers.On("before_train"))(
        lambda manager: seen.append(manager.iteration)
    )
    options = {"checkpoint": ext.Checkpoint(resume=resume), "epochs": epochs, "out_dir": out_dir}
    return error_of(lambda: run(ext.Distribute(), note, **options)) or seen[0]


def starts(_):
    tuning = ppx.StartFrom("source", weights_only=True)
    found = [start_of("source", True, 2), start_of("source", False, 2)]
    found += [start_of("tuned", tuning, epochs) for epochs in (1, 2)]
    found += [start_of("tuned", "source", 3), start_of("tuned", "fresh", 1)]
    found += [start_of("early", ppx.StartFrom("source", epoch=1), epochs) for epochs in (2, 3)]
    if rank() == 0:
        flip(Path("source/checkpoints/iter_6.pt"))
    return [*found, start_of("branch", "source", 2), start_of("source", True, 2)]


def test_each_kind_of_start_on_two_ranks():
    first, second = results_of(2, "-m", __name__)["starts"]
    assert first == second
    assert "resume is False" in first.pop(1)
    assert first == [0, 0, 3, 6, 0, 3, 6, 3, 3]


if __name__ == "__main__":
    run_scenarios({"starts": starts})
