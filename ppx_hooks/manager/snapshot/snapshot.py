"""Capture and restore the state of a run."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ppx_hooks._support.console.messages import warn_inexact
from ppx_hooks._support.models import modules, states
from ppx_hooks._support.models.optimizers import load_optimizer, optimizer_state
from ppx_hooks._support.rng import GlobalGenerators, reseed
from ppx_hooks._support.serialization import codec, members
from ppx_hooks.data.loaders import is_single_pass
from ppx_hooks.manager.parts import Parts
from ppx_hooks.manager.snapshot import differences, fit, settings, unfinished
from ppx_hooks.manager.snapshot.gradients import CarriedGradients
from ppx_hooks.manager.snapshot.groups import ParamGroups, regroup
from ppx_hooks.manager.snapshot.schema import (
    FORMAT,
    ByName,
    RankState,
    State,
    check_format,
    migrated,
)
from ppx_hooks.manager.snapshot.switches import Switches

# The keys of a state that `restore_rng_and_data` applies.
_APPLIED_LATE = (
    *("ranks", "process", "world_size", "data_size"),
    *("switched", "settings", "gradients", "reused_gradients", "accumulation"),
)


class Snapshot:
    """The one place that reads and writes all of a run's state.

    Weights and counters are restored at once. The random state and the place in the data are
    pending until just before the next step, so that nothing in between can disturb them.

    Attributes:
        final_observation: What was reported at the end of the run, once it has stopped.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts, self._progress, self._components = parts, parts.progress, parts.components
        self._pending: State | None = None
        self._settings: ByName = {}
        self._switches = Switches(parts.components)
        self._groups = ParamGroups(parts.components)
        self._structure: fit.Structure | None = None
        self._has_told_of_structure = False
        self.final_observation: ByName = {}
        self._same_data = True
        self._lacks_weights = False
        self._gradients = CarriedGradients()

    @property
    def is_pending(self) -> bool:
        """Whether a state waits for `restore_rng_and_data`."""
        return self._pending is not None

    @property
    def has_unfinished_tick(self) -> bool:
        """Whether the pending state was saved between an update and its cut."""
        saved = self._pending and self._own_or_first(self._pending).get("unfinished")
        return bool(saved and saved["rest"]["at"] != "fetch")

    def note_script(self) -> None:
        """Record the run as the script has set it up, before any checkpoint changes it."""
        self._note_optimizers()
        # A checkpoint holds rank 0's. Each other rank's shard is verified by its fingerprint.
        self._settings["data"] = self._parts.ranks.from_main(
            "the data", self._parts.data.settings()
        )
        self._settings.setdefault("handler", settings.of_handler(self._components.handler))
        self._switches.note_script()
        if self._parts.own_step:
            self._gradients.watch(self._components.grouped_optimizers)
        if self._pending is not None:
            self._check_handler(self._pending)
            self._check_data(self._pending)

    def note_structure(self) -> None:
        """Record the models and optimizers as they are when a checkpoint would be loaded."""
        self._structure = self._structure or fit.Structure(self._components)

    def script_hyperparameters(self) -> ByName:
        """Return the optimizers' settings from before any checkpoint changed them."""
        noted: ByName | None = self._settings.get("optimizers")
        return noted or settings.of_optimizers(self._components.grouped_optimizers)

    def _note_optimizers(self) -> None:
        if "optimizers" not in self._settings:
            optimizers = self._components.grouped_optimizers
            self._settings["optimizers"] = settings.of_optimizers(optimizers)
            self._groups.note_script()

    def close(self) -> None:
        """Stop observing the optimizers."""
        self._gradients.close()

    # Capture.

    def capture(self, all_ranks: bool) -> ByName:
        """Return the state, encoded. With `all_ranks`, the ranks call this together."""
        state: Any = self._capture(all_ranks)
        if self._structure and (changes := self._structure.changes(state)):
            # The script that loads this may have another optimizer, with other settings.
            state |= {"restructured": True, "settings": self._settings | {"optimizers": {}}}
            self._tell_of_structure(changes)
        if (pending := self._pending) is not None:
            state |= {key: value for key, value in pending.items() if key in _APPLIED_LATE}
            state["extensions"] = pending["extensions"] | state["extensions"]
        return codec.encode(state)  # type: ignore[no-any-return]

    def _tell_of_structure(self, changes: list[str]) -> None:
        if not self._has_told_of_structure:
            self._has_told_of_structure = True
            more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
            self._say(
                f"A new start of this script cannot load the state of iteration "
                f"{self._progress.iteration} or later: {', '.join(changes[:3])}{more}. {fit.CURE}"
            )

    def hold(self) -> None:
        """Keep what the end of a run would lose, so that it can go on in this process."""
        state = self._capture(all_ranks=False)
        if is_single_pass(self._parts.data.loader):  # It keeps its own place.
            state["ranks"][0]["data"] = None
        self._pending = _without_weights(state)
        # The switches stay where they are, or where the script sets them before it goes on.
        del self._pending["switched"]  # type: ignore[misc]
        self._progress.resumed = self._progress.resumed_in_place = True

    def _capture(self, all_ranks: bool) -> State:
        parts, progress, components = self._parts, self._progress, self._components
        ranks, feed, optimizers = parts.ranks, parts.data.feed, components.optimizers
        extensions, state_objects = (
            {name: members.capture(member, components.device) for name, member in group.items()}
            for group in (parts.registry.by_name, components.state_objects)
        )
        own: RankState = {
            "random": GlobalGenerators(device=components.device).capture(),
            "data": None if feed is None else feed.state_dict(),
            "windows": parts.reports.windows.state_dict(with_current=self._counts_observation()),
            "stop_request": progress.stop_request,
            "unfinished": unfinished.capture(parts),
        }
        by_rank = {ranks.rank: own}
        if all_ranks and ranks.size > 1:
            own |= self._differences_from_main(extensions, state_objects)
            on_host = codec.map_tensors(codec.encode(own), torch.Tensor.cpu)
            gathered = dict(enumerate(ranks.to_main("a checkpoint", on_host)))
            by_rank = codec.decode(gathered | {ranks.rank: on_host})
        return {
            "format": FORMAT,
            "iteration": progress.iteration,
            "epoch": progress.epoch,
            "epoch_starts": [progress.last_epoch_start, progress.epoch_start],
            "epoch_begun": progress.epoch_begun,
            "totals": parts.totals.state_dict(all_ranks),
            "elapsed_time": progress.elapsed_time,
            "started": progress.stage != "new" or progress.resumed,
            "stop": {
                "reason": progress.stop_reason,
                "by": progress.stopped_by,
                "limits": parts.limits.state_dict(),
            },
            "models": {n: states.plain_state(model) for n, model in components.models.items()},
            "optimizers": {name: optimizer_state(o) for name, o in optimizers.items()},
            "optimizer_kinds": {name: type(o).__name__ for name, o in optimizers.items()},
            "loose_parameters": {n: p.detach() for n, p in components.loose_parameters().items()},
            "gradients": self._needed_gradients(every=unfinished.needs_update(parts)),
            "reused_gradients": dict(self._gradients.reusing),
            "scaler": {name: scaler.state_dict() for name, scaler in components.scalers.items()},
            "state_objects": state_objects,
            "extensions": extensions,
            "reported": sorted(parts.reports.keys),
            "config": parts.config,
            "settings": self._settings,
            "switched": self._switches.changed(),
            "param_groups": self._groups.changed(),
            "restructured": False,
            "accumulation": parts.data.changed_accumulation(),
            "final_observation": self._note_final_observation(),
            "process": _process(),
            "world_size": ranks.size,
            "data_size": ranks.data.size,
            "ranks": by_rank,
        }

    def _note_final_observation(self) -> ByName:
        """A run may be saved at its last cut, and again after a closing evaluation."""
        if self._progress.stopped:
            self.final_observation |= unfinished.savable_reports(self._parts.reports.observation)
        return self.final_observation

    def _counts_observation(self) -> bool:
        """Return whether the observation is an iteration's, and so belongs in the windows."""
        return self._progress.iteration > 0 and not self._parts.reports.is_kept_open

    def _needed_gradients(self, every: bool) -> dict[str, torch.Tensor]:
        needed = {
            name
            for name, optimizer in self._components.grouped_optimizers.items()
            if every or (self._parts.own_step and self._gradients.are_needed(name, optimizer))
        }
        if not needed:
            return {}
        return {
            key: parameter.grad
            for key, parameter in self._components.trained_parameters().items()
            if parameter.grad is not None and key.rpartition("/")[0] in needed
        }

    def _differences_from_main(self, extensions: ByName, state_objects: ByName) -> RankState:
        entries, gradients = self._parts.registry.by_name, self._needed_gradients(every=False)
        parts: dict[tuple[str, ...], ByName] = {
            ("extensions",): {n: s for n, s in extensions.items() if not entries[n].replicated},
            ("state_objects",): state_objects,
            ("gradients",): gradients,
        }
        for name, model in self._components.models.items():
            keys = {modules.plain_name(model, key) for key, _ in model.named_buffers()}
            state = states.plain_state(model) if keys else {}
            parts["buffers", name] = {key: value for key, value in state.items() if key in keys}
        values = {(*at, name): value for at, part in parts.items() for name, value in part.items()}
        own: Any = {}
        for (*at, name), value in differences.from_main(values, self._parts.ranks).items():
            functools.reduce(lambda part, key: part.setdefault(key, {}), at, own)[name] = value
        return own  # type: ignore[no-any-return]

    # Restore.

    def restore(
        self, encoded: Mapping[str, Any], changed: str, in_place: bool, consume: bool
    ) -> None:
        """Check that a state fits, and restore all that need not wait."""
        check_format(encoded)
        progress, components = self._progress, self._components
        state = migrated(codec.decode(dict(encoded)))
        self._note_optimizers()
        regrouped = self._groups.to_restore(state["param_groups"])
        fit.check_fit(components, state, regrouped)
        before = state["settings"].get("optimizers", {})
        edits = settings.edits(before, self._settings["optimizers"], changed, self._say)
        progress.changed = changed
        if "data" in self._settings:
            self._check_handler(state)
            self._check_data(state)
        for name, groups in regrouped.items():
            regroup(components.optimizers[name], groups, state["optimizers"][name])
        self._restore_weights(state, consume)
        settings.apply(edits, components.optimizers)
        progress.iteration, progress.epoch = state["iteration"], state["epoch"]
        progress.last_epoch_start, progress.epoch_start = state["epoch_starts"]
        progress.epoch_begun = state["epoch_begun"]
        self._parts.totals.load_state_dict(state["totals"])
        progress.set_clock(state["elapsed_time"], running=False)
        progress.resumed, progress.resumed_in_place = state["started"], in_place
        stop = state["stop"]
        raised = stop["limits"] is not None and self._parts.limits.raised_since(stop["limits"])
        progress.stop_reason = None if raised else stop["reason"]
        progress.stopped_by, progress.stop_request = stop["by"], None
        self._parts.reports.keys.update(state["reported"])
        self.final_observation = state["final_observation"]
        self._pending = _without_weights(state)
        self.restore_members()

    def _restore_weights(self, state: State, consume: bool) -> None:
        components = self._components
        # A best file holds the weights that were evaluated, and beside them those that train on.
        weights: Any = state.get("training_models", state["models"])
        self._lacks_weights = any(map(modules.is_blank, components.models.values()))
        cast = any(states.dtypes_differ(m, weights[name]) for name, m in components.models.items())
        for name, model in components.models.items():
            states.load_plain_state(model, weights[name])
        for name, optimizer in components.optimizers.items():
            load_optimizer(optimizer, state["optimizers"][name], cast=cast, copy=not consume)
        for name, parameter in components.loose_parameters().items():
            if name in state["loose_parameters"]:
                saved = modules.laid_out_like(parameter, state["loose_parameters"][name])
                parameter.detach().copy_(saved)

    def _check_handler(self, state: State) -> None:
        before, now = state["settings"].get("handler", {}), self._settings["handler"]
        if kept := settings.handler_values_to_keep(before, now, self._progress.changed, self._say):
            state["switched"] = kept | state["switched"]

    def _check_data(self, state: State) -> None:
        data, saved = self._parts.data, state["settings"].get("data", {})
        before, note = data.comparable(saved, state["data_size"], self._parts.ranks.data)
        changed, feed = self._progress.changed, data.feed
        self._same_data = settings.same_data(before, self._settings["data"], changed, self._say)
        if note is not None:
            self._say(note)
        place = self._own_or_first(state).get("data")
        if self._same_data and feed is not None and place is not None:
            self._same_data = feed.verify(place, state["data_size"], self._data_policy)
            if not self._same_data and changed == "report":
                self._say(
                    "The samples are not the checkpoint's. The run goes on with the script's."
                )

    @property
    def _data_policy(self) -> str:
        return "adopt" if self._progress.changed == "report" else self._progress.changed

    def _say(self, text: str) -> None:
        self._parts.manager.say(text)

    def _own(self, state: State) -> RankState | None:
        """Return this rank's part, unless the state is from another division of the data."""
        ranks, peers = self._parts.ranks, _peers_in(state)
        if state["data_size"] != ranks.data.size:
            return None
        peer = ranks.peers.rank if peers == ranks.peers.size else 0
        return state["ranks"].get(ranks.data.rank * peers + peer)

    def _own_or_first(self, state: State) -> RankState:
        return self._own(state) or state["ranks"].get(0, {})

    def restore_members(self) -> None:
        """Restore the extensions and the like. Some may have been registered since `restore`."""
        parts, components, state = self._parts, self._components, self._pending
        if state is None:
            return
        parts.data.restore_accumulation(state["accumulation"])
        entries = parts.registry.by_name
        own = self._own(state) or {}
        groups: list[tuple[Mapping[str, Any], ByName]] = [
            (entries, differences.applied(state["extensions"], own.get("extensions", {}))),
            (
                components.state_objects,
                differences.applied(state["state_objects"], own.get("state_objects", {})),
            ),
            (components.scalers, state["scaler"]),
        ]
        for group, saved in groups:
            for name, member in list(group.items()):
                if name in saved:  # Each gets a copy of its own, which it may keep and change.
                    members.restore(member, saved[name], components.device)
        for name, buffers in own.get("buffers", {}).items():
            states.load_plain_state(components.models[name], buffers)
        sources = [own] if own else _first_peers(state) if parts.ranks.is_main else []
        parts.reports.windows.load_state_dict(*(source["windows"] for source in sources))

    def restore_rng_and_data(self, seek: bool) -> None:
        """Restore what has waited. Without `seek`, the run is over and its data is left alone."""
        parts, progress, state = self._parts, self._progress, self._pending
        if state is None:
            if progress.iteration and seek:  # The script has set the iteration.
                self._seek_by_counters()
            return
        if self._lacks_weights and not any(map(modules.is_blank, self._components.models.values())):
            raise RuntimeError(
                "The run's state was loaded while its model was on the meta device, so the weights "
                "are missing. Leave resuming to Checkpoint, and do not set manager.iteration."
            )
        self._switches.restore(state.get("switched", {}), undo_others=progress.stage == "training")
        # Processes that a script has joined without Distribute are each a run of their own.
        if parts.ranks.size == state["world_size"] == 1 and state["process"] != _process():
            if state["ranks"]:
                warn_inexact(
                    "the checkpoint holds the random state and the data of another process",
                    "Add extensions.Distribute and Checkpoint on every rank.",
                )
            state["ranks"] = {}
        own = self._own(state)
        if seek:
            self._pending, self.final_observation = None, {}
            self._seek(state)
            self._restore_gradients(state, own or {})
            unfinished.restore(parts, self._own_or_first(state).get("unfinished"))
        elif parts.data.feed and (place := self._own_or_first(state).get("data")):
            parts.data.feed.verify(place, state["data_size"], self._data_policy, will_seek=False)
        if own is not None or (parts.ranks.data.is_main and 0 in state["ranks"]):
            GlobalGenerators(device=self._components.device).restore(
                self._own_or_first(state)["random"]
            )
        elif state["ranks"]:
            reseed(torch.initial_seed(), progress.iteration, parts.ranks.data.rank)
        if own is not None and progress.stop_reason is None and parts.ranks.size > 1:
            progress.stop_request = own["stop_request"]

    def _restore_gradients(self, state: State, own: RankState) -> None:
        saved = state["gradients"] | own.get("gradients", {})
        self._gradients.reusing = dict(state["reused_gradients"])
        for key, parameter in self._components.trained_parameters().items():
            if key in saved:
                gradient = modules.laid_out_like(parameter, saved[key])
                parameter.grad = gradient.to(parameter.device, copy=True)
            elif self._progress.stage == "training":
                parameter.grad = None

    def _seek(self, state: State) -> None:
        data, progress = self._parts.data, self._progress
        place = self._own_or_first(state).get("data")
        if data.feed is None or place is None:
            if not is_single_pass(data.loader) or not state["ranks"]:
                self._seek_by_counters(warn=True)
            return
        every = [own for rank in _first_peers(state) if (own := rank.get("data")) is not None]
        data.go_to(place, state["data_size"], self._same_data, self._data_policy, every)
        has_restarted = not data.feed.position and place["position"] > 0
        if has_restarted and data.epoch_length is None:
            progress.epoch_start, progress.epoch_begun = progress.iteration, False

    def _seek_by_counters(self, warn: bool = False) -> None:
        data, progress = self._parts.data, self._progress
        done = (progress.iteration - progress.epoch_start) * data.accumulate
        if data.feed is not None:
            data.feed.begin_at(progress.epoch, 0 if data.epoch_length else done)
        if warn and done and data.feed is None:
            warn_inexact(
                "the loop resumes within an epoch, and its loader starts from the top",
                "Wrap it: loader = manager.resumable(loader).",
            )
        elif warn and done:
            warn_inexact(
                "the checkpoint has no place in the data, so this epoch may hold other batches",
                "Checkpoints that this run writes will have one.",
            )


def _peers_in(state: State) -> int:
    return state["world_size"] // state["data_size"]


def _first_peers(state: State) -> list[RankState]:
    """List the parts of one rank for each share of the data."""
    return [own for rank, own in sorted(state["ranks"].items()) if not rank % _peers_in(state)]


def _without_weights(state: Any) -> State:
    """The weights are in the models. Holding them a second time would double the memory."""
    return {k: v for k, v in state.items() if not k.endswith(("models", "optimizers"))}  # type: ignore[return-value]


def _process() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
