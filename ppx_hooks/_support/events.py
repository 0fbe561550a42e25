"""The events of a run, in the order in which they happen.

::

    after_hook_is_attached
    before_init
    (the models go to the device)
    after_init                      wrap models here
    restore                         load a checkpoint here
    before_train
    for each epoch:
        before_train_epoch
        for each iteration:
            before_train_iter
            (the update; `iteration` goes up)
            after_train_iter
            after_train_epoch       on an epoch's last iteration, after `epoch` goes up
            (the tick: triggers fire, high priority first)
                before_test         an evaluation is an entry of the tick
                before_test_epoch
                for each batch: before_test_iter, after_test_iter
                after_test_epoch
                after_test
            (the cut: checkpoints are taken)
                after_rollback      if an action of the cut has loaded an earlier state
    after_train                     or on_exception, after any error
    (every extension is finalized)

An extension listens to an event with a method of that name, ``method(manager)``, and a plain
function with ``trigger=On(event)``.
"""

from typing import Final

EVENTS: Final = (
    "after_hook_is_attached",
    "before_init",
    "after_init",
    "restore",
    "before_train",
    "before_train_epoch",
    "before_train_iter",
    "after_train_iter",
    "after_train_epoch",
    "before_test",
    "before_test_epoch",
    "before_test_iter",
    "after_test_iter",
    "after_test_epoch",
    "after_test",
    "after_rollback",
    "after_train",
    "on_exception",
)

TEST_EVENTS: Final = frozenset(event for event in EVENTS if "_test" in event)
TICK: Final = "tick"

#: An extension's ``glance`` is called after every so many updates, which spares it a tick.
GLANCE_PERIOD: Final = 5
