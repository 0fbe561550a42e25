import pytorch_pfn_extras as ppe

from ppx_hooks._support.internals.ppe_writer import run_cleanup_hooks
from tests.support import idle_trainer


def test_the_hooks_that_snapshot_adds_to_a_writer_can_be_run(tmp_path):
    snapshot = ppe.training.extensions.snapshot(n_retains=1)
    trainer = idle_trainer(max_epochs=1, extensions=[snapshot])
    trainer.run([0])
    (tmp_path / "result/snapshot_iter_9").touch()
    run_cleanup_hooks(trainer.manager.writer)
    assert len(list(tmp_path.glob("result/snapshot*"))) == 1, "ppe's Writer._post_save has changed"
