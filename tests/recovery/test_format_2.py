"""A run that release 0.2.0 has saved in the middle of a roll-back follows its decisions."""

from ppx_hooks.migrations import recovery
from tests.recovery.runs import Run, without
from tests.recovery.test_skipping import STEADY
from tests.support import assert_same

FINDING = {"kind": "spike", "text": "the loss is 9, where 1 is usual", "rank": 0}
FINDING |= {"is_in_data": False, "is_tolerable": False, "values": {"loss": 9.0, "grad_norm": 1.0}}
ROLLBACK = {"first": 12, "since": 22, "last": 29, "cause": "8 updates in a row were bad"}
SAVED = {
    "record": {
        "histories": {"main:0": {"losses": [1.0], "levels": [], "began_trained": False}},
        **{"sizes": {}, "kept_at": 10, "refused_at": -1000, "troubles": [], "in_a_row": 0},
        **{"suspects": [], "are_spikes": True, "are_tolerable": True, "bursts": []},
        **{
            "first_losses": [],
            "totals": {},
            "story": ["Cannot fetch https://me:hunter2hunter2@example.invalid"],
        },
    },
    "plan": {
        "rollbacks": [ROLLBACK | {"healthy_loss": None}],
        **{"floor": 0, "furthest": 33, "undone": {33: FINDING}, "checked": [], "new_levels": []},
        **{"excuses": [], "trial": None, "next_trial": 0, "returns": 2},
        **{"going_back": None, "halt": None},
    },
}


def test_what_it_had_decided_to_leave_out_stays_out():
    state = Run(max_iterations=10, model=STEADY).run().trainer.state_dict()
    state["extensions"]["Recover"]["extension"] = SAVED
    run = Run("later", max_iterations=40, model=STEADY)
    run.trainer.load_state_dict(recovery.from_format_2(state))
    oracle = without([*range(12, 30), 33], batches=40, model=STEADY)
    assert_same(run.run().learned(), oracle.learned())
    assert "hunter2" not in str(run.trainer.state_dict()["extensions"]["Recover"])
