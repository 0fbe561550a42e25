"""The state of a run, and its format."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ppx_hooks._support import codec, modules, states
from ppx_hooks._support.console import warn_inexact
from ppx_hooks._support.generators import Streams, reseed
from ppx_hooks._support.states import load_optimizer
from ppx_hooks.manager import settings
from ppx_hooks.manager.run import RunState

FORMAT = 1
State = dict[str, Any]
_APPLIED_ON_ARRIVAL = ("ranks", "process", "world_size", "switched", "settings")


def check_format(state: Any) -> None:
    """Refuse what is no state of a run, or one from a later release."""
    if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
        raise ValueError(
            "This is no checkpoint of a run: it has no format version. "
            "To load weights alone, use ppx_hooks.load_weights."
        )
    if state["format"] > FORMAT:
        raise ValueError(
            f"The checkpoint has format {state['format']}, and this release of ppx_hooks reads "
            f"up to format {FORMAT}. Upgrade ppx_hooks."
        )


class StateKeeper:
    """Saves and loads a run.

    Models and counters load at once. The random streams and the place in the data wait for
    `arrive`, just before the first step, so that nothing in between can disturb them.
    """

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._loaded: State | None = None
        self._settings: State | None = None
        self._switches: dict[str, bool] | None = None
        self.same_data = True

    def note_start(self) -> None:
        """Record the run as the script has set it up, before any checkpoint changes it."""
        run = self._run
        self._note_optimizers()
        assert self._settings is not None
        self._settings["data"] = {}
        if run.feed is not None:
            self._settings["data"] = {**run.feed.settings(), "accumulate": run._accumulate}
        self._switches = {name: getattr(*at) for name, at in self._switch_places().items()}

    def _note_optimizers(self) -> None:
        if self._settings is None:
            self._settings = {"optimizers": settings.of_optimizers(self._run.optimizers)}

    def _switch_places(self) -> dict[str, tuple[Any, str]]:
        places: dict[str, tuple[Any, str]] = {}
        for name, model in self._run.models.items():
            for key, module in model.named_modules():
                places[f"{name}/{modules.plain_name(model, key)}/training"] = module, "training"
            for key, tensor in model.named_parameters():
                places[f"{name}/{modules.plain_name(model, key)}/grad"] = tensor, "requires_grad"
        return places

    def save(self, everyone: bool) -> State:
        """Return the state. With `everyone`, ranks call this together and add their own parts."""
        run, loaded = self._run, self._loaded
        extensions = {name: entry.state_dict() for name, entry in run._entries.items()}
        state_objects = {name: o.state_dict() for name, o in run.state_objects.items()}
        own = {
            "random": Streams(device=run.device).capture(),
            "data": None if run.feed is None else run.feed.state_dict(),
            "windows": run.windows.state_dict(),
            "stop_wish": run._stop_wish,
        }
        parts = {run.ranks.rank: own}
        if everyone and run.ranks.size > 1:
            if not run.ranks.is_main:
                own |= self._rank_part(extensions, state_objects)
            on_host = codec.map_tensors(codec.encode(own), torch.Tensor.cpu)
            parts = dict(enumerate(map(codec.decode, run.ranks.exchange("a checkpoint", on_host))))
        switches = self._switches or {}
        state = {
            "format": FORMAT,
            "iteration": run.iteration,
            "epoch": run.epoch,
            "epoch_starts": [run.last_epoch_start, run.epoch_start],
            "elapsed_time": run.elapsed_time,
            "started": run._sealed or run.resumed,
            "stop": {
                "reason": run.stop_reason,
                "by": run._stopped_by,
                "limits": run.limits.state_dict(),
            },
            "models": {name: states.plain_state(model) for name, model in run.models.items()},
            "optimizers": {name: o.state_dict() for name, o in run.optimizers.items()},
            "optimizer_kinds": {name: type(o).__name__ for name, o in run.optimizers.items()},
            "loose_parameters": self._loose_parameters(),
            "scaler": {name: scaler.state_dict() for name, scaler in run.scalers.items()},
            "state_objects": state_objects,
            "extensions": extensions,
            "reported": sorted(run.reported),
            "settings": self._settings or {},
            # What the run itself has frozen or put in eval mode, but not what the script has.
            "switched": {
                name: getattr(*at)
                for name, at in self._switch_places().items()
                if getattr(*at) != switches.get(name, getattr(*at))
            },
            "process": _process(),
            "world_size": run.ranks.size,
            "ranks": parts,
        }
        if loaded is not None:  # These have not been applied yet.
            state |= {key: loaded[key] for key in _APPLIED_ON_ARRIVAL}
            state["extensions"] = loaded["extensions"] | extensions
        return codec.encode(state)  # type: ignore[no-any-return]

    def _loose_parameters(self) -> dict[str, torch.Tensor]:
        """Return what the optimizers train outside the models, such as a learned temperature."""
        held = {p for model in self._run.raw_models.values() for p in model.parameters()}
        return {
            f"{name}/{number}": parameter
            for name, optimizer in self._run.optimizers.items()
            for number, parameter in enumerate(modules.parameters_of(optimizer))
            if parameter not in held
        }

    def _rank_part(self, extensions: State, state_objects: State) -> State:
        """Return what may differ from rank 0's state."""
        run = self._run
        buffers = {}
        for name, model in run.models.items():
            keys = {modules.plain_name(model, key) for key, _ in model.named_buffers()}
            buffers[name] = {k: v for k, v in states.plain_state(model).items() if k in keys}
        differing = {
            name: state
            for name, state in extensions.items()
            if not getattr(run._entries[name].extension, "replicated", False)
        }
        return {"buffers": buffers, "extensions": differing, "state_objects": state_objects}

    def load(self, encoded: Mapping[str, Any], changed: str) -> None:
        """Check that a state fits, and load all that need not wait."""
        check_format(encoded)
        run, state = self._run, codec.decode(dict(encoded))
        self._note_optimizers()
        self._check_fit(state)
        run.changed = changed
        assert self._settings is not None
        before = state["settings"].get("optimizers", {})
        edits = settings.edits(before, self._settings["optimizers"], changed)
        if "data" in self._settings:
            self.check_data(state)
        for name, model in run.models.items():
            states.load_plain_state(model, state.get("training_models", state["models"])[name])
        for name, optimizer in run.optimizers.items():
            load_optimizer(optimizer, state["optimizers"][name])
        for name, parameter in self._loose_parameters().items():
            if name in (loose := state.get("loose_parameters", {})):
                parameter.detach().copy_(modules.laid_out_like(parameter, loose[name]))
        settings.apply(edits, run.optimizers)
        run.iteration, run.epoch = state["iteration"], state["epoch"]
        run.last_epoch_start, run.epoch_start = state["epoch_starts"]
        run._elapsed, run.resumed = state["elapsed_time"], state["started"]
        raised = run.limits.raised_since(state["stop"]["limits"])
        run.stop_reason = None if raised else state["stop"]["reason"]
        run._stopped_by = state["stop"].get("by")
        run.reported.update(state["reported"])
        # The weights are in the models now. Holding them here would double the memory.
        self._loaded = {k: v for k, v in state.items() if not k.endswith(("models", "optimizers"))}
        self.load_members()

    def _check_fit(self, state: State) -> None:
        run, found = self._run, {}
        for part, own in (("models", run.models), ("optimizers", run.optimizers)):
            for name in own.keys() ^ state[part].keys():
                where = "missing from the checkpoint" if name in own else "not in this run"
                found[f"{part}[{name!r}]"] = where
        for name in run.models.keys() & state["models"].keys():
            states.materialize(run.models[name], state["models"][name])
            differences = states.differences(run.models[name], state["models"][name])
            found |= {f"{name}: {key}": how for key, how in differences.items()}
        for name in run.optimizers.keys() & state["optimizers"].keys():
            saved = [len(group["params"]) for group in state["optimizers"][name]["param_groups"]]
            own_sizes = [len(group["params"]) for group in run.optimizers[name].param_groups]
            if saved != own_sizes:
                found[f"optimizers[{name!r}]"] = f"groups of {saved} parameters, now {own_sizes}"
        for name, kind in state.get("optimizer_kinds", {}).items():
            if name in run.optimizers and kind != type(run.optimizers[name]).__name__:
                found[f"optimizers[{name!r}]"] = (
                    f"{kind}, now {type(run.optimizers[name]).__name__}"
                )
        if found:
            raise ValueError(
                f"The checkpoint does not fit this run:{states.list_differences(found)}\n"
                "Use another out_dir for a new run. load_weights(strict=False) takes what fits."
            )

    def check_data(self, state: State | None = None) -> None:
        """Compare the data with the data that the state was saved with."""
        if state := state or self._loaded:
            assert self._settings is not None
            before = state["settings"].get("data", {})
            if state["world_size"] != self._run.ranks.size:  # A shard's length changes with it.
                before = {key: value for key, value in before.items() if key != "data length"}
            self.same_data = settings.same_data(before, self._settings["data"], self._run.changed)

    def _own_part(self, state: State) -> State | None:
        ranks = self._run.ranks
        return state["ranks"].get(ranks.rank) if state["world_size"] == ranks.size else None

    def load_members(self) -> None:
        """Load the extensions and the like. Some may have been registered since `load`."""
        run, state = self._run, self._loaded
        if state is None:
            return
        if run._sealed and run._stopped_by not in (None, *run._entries):
            run.stop_reason = None
        own = self._own_part(state) or {}
        for key, members in (
            ("extensions", run._entries),
            ("state_objects", run.state_objects),
            ("scaler", run.scalers),
        ):
            saved = state[key] | own.get(key, {})
            for name in members:
                if name in saved:
                    members[name].load_state_dict(codec.decode(codec.encode(saved[name])))
        for name, buffers in own.get("buffers", {}).items():
            states.load_plain_state(run.models[name], buffers)
        if own:
            run.windows.load_state_dict(own["windows"])
        else:
            parts = state["ranks"].values() if run.ranks.is_main else ()
            run.windows.load_state_dict(*(part["windows"] for part in parts))

    @property
    def is_loaded(self) -> bool:
        """Whether a state waits for `arrive`."""
        return self._loaded is not None

    def arrive(self, going_on: bool) -> None:
        """Go to the saved place in the data and in the random streams."""
        run, state = self._run, self._loaded
        if state is None:
            return
        places = self._switch_places()
        for name in state["switched"].keys() & places.keys():
            setattr(*places[name], state["switched"][name])
        # Processes that a script has joined without Distribute are each a run of their own.
        if run.ranks.size == state["world_size"] == 1 and state["process"] != _process():
            if state["ranks"]:
                warn_inexact(
                    "the checkpoint holds the random state and the data of another process",
                    "Add extensions.Distribute and Checkpoint on every rank.",
                )
            state["ranks"] = {}
        own = self._own_part(state)
        if going_on:
            self._loaded = None
            self._seek(state, own)
        if own is not None or (run.ranks.is_main and 0 in state["ranks"]):
            Streams(device=run.device).restore((own or state["ranks"][0])["random"])
        elif state["ranks"]:
            reseed(torch.initial_seed(), run.iteration, run.ranks.rank)
        if own is not None and run.stop_reason is None and run.ranks.size > 1:
            run._stop_wish = own["stop_wish"]

    def _seek(self, state: State, own: State | None) -> None:
        run = self._run
        place = (own or state["ranks"].get(0, {})).get("data")
        midway = run.iteration > run.epoch_start
        if run.feed is not None and place is not None:
            run.feed.load_state_dict(place, state["world_size"], self.same_data)
            if not self.same_data and midway and run._epoch_length is None:
                run.epoch_start = run.iteration
        elif run.feed is None and run.iteration and midway:
            warn_inexact(
                "the loop resumes within an epoch, and its loader starts from the top",
                "Wrap it: loader = manager.resumable(loader).",
            )
        elif run.feed is not None:
            done = (run.iteration - run.epoch_start) * run._accumulate
            run.feed.begin_at(run.epoch, 0 if run._epoch_length else done)
            if midway:
                warn_inexact(
                    "the checkpoint has no place in the data, so this epoch may hold other batches",
                    "Checkpoints that this run writes will have one.",
                )


def _process() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
