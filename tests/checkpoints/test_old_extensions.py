"""The states of stock extensions and triggers in format 1 load into today's."""

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.migrations.extensions import from_format_1


def test_a_throughput_and_a_best_value_of_format_1_go_on_and_other_states_stay():
    best = ["MinValueTrigger", {"key": "val/loss", "best": 0.5}]
    own = {"extension": {"items": 1, "more": 2}, "triggers": [["Own", {"key": 1, "best": 2}]]}
    entries = {"speed": {"extension": {"items": 8, "seconds": 2}, "triggers": [best]}, "own": own}
    state = from_format_1({"extensions": entries, "ranks": {1: {"extensions": entries}}})
    for part in state, state["ranks"][1]:
        throughput, trigger = ext.Throughput(), ppx.triggers.MinValueTrigger("val/loss")
        throughput.load_state_dict(part["extensions"]["speed"]["extension"])
        trigger.load_state_dict(part["extensions"]["speed"]["triggers"][0][1])
        assert (throughput.state_dict()["items"], trigger.state_dict()["best"]) == (8, 0.5)
        assert part["extensions"]["own"] == own
