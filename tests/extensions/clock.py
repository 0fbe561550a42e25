"""A clock that moves only when a test says so."""

import ppx_hooks as ppx


class Clock:
    def __init__(self, monkeypatch):
        self.now = 100.0
        for module in (
            "extensions.monitors.timing",
            "extensions.monitors.throughput",
            "hooks.timer",
            "manager.progress",
        ):
            monkeypatch.setattr(f"ppx_hooks.{module}.perf_counter", lambda: self.now)

    def spend(self, seconds):
        """Return a function of anything that takes that long."""

        def spend(*_):
            self.now += seconds

        return spend

    def data(self, batches, seconds):
        """Return a loader that takes that long for each batch."""
        spend = self.spend(seconds)

        class Slow:
            def __iter__(self):
                for batch in batches:
                    spend()
                    yield batch

        return Slow()

    def evaluate(self, trainer, seconds):
        trainer.extend(ppx.Evaluator(self.spend(seconds), trainer.models, loader=[0]))
