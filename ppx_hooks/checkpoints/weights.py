"""Use a checkpoint outside its run: for fine-tuning, inference or a look inside."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks._support.models import modules, states
from ppx_hooks._support.serialization import codec, walk
from ppx_hooks.checkpoints import finding, pretrained, store
from ppx_hooks.checkpoints.targets import Targets
from ppx_hooks.distributed.topology import Ranks, everyone
from ppx_hooks.manager.snapshot import check_format
from ppx_hooks.storage import Location, PathOrUrl


def load_checkpoint(
    source: PathOrUrl, *, models: nn.Module | Mapping[str, nn.Module] | None = None
) -> dict[str, Any]:
    """Return the whole state of a run as a dict, verified, whatever its form in storage::

        state = load_checkpoint("result")   # the newest checkpoint of that run
        state["iteration"], state["models"]["main"]

    It is what ``trainer.state_dict()`` gave, on the host, and ``load_state_dict`` takes it.

    Args:
        source: A checkpoint, a run's folder or a folder of `KeepBest`, as a path or a URL.
        models: The run's models. They stand in for frozen tensors whose shared file is missing.
    """
    named = {"main": models} if isinstance(models, nn.Module) else models
    _, state = finding.load_first(source, lambda path: store.read(path, named))
    check_format(state)
    return state  # type: ignore[no-any-return]


def read_weights(
    source: PathOrUrl,
    name: str | None = None,
    model: nn.Module | None = None,
    trained_only: bool = False,
) -> dict[str, Any]:
    """Return one model's weights from a checkpoint, a run's folder or a file of weights."""
    location = storage.location(source)
    own = {} if model is None else {"main": model}
    targets = Targets(own)

    def weights_in(state: Any) -> Any:
        if not isinstance(state, Mapping):
            raise ValueError(f"{location} holds a {type(state).__name__}, not weights by name.")
        if trained_only and not ("format" in state and "trained" in state):
            raise ValueError(
                f"{location} does not say which parameters were trained, as the files of "
                "Checkpoint and KeepBest now do. Leave out trained_only."
            )
        if not isinstance(state.get("models"), Mapping):
            return state
        if "format" in state:
            check_format(state)
        models = state["models"]
        default = next(iter(models)) if len(models) == 1 else "main"
        chosen = arguments.one_of("name", default if name is None else name, models)
        if trained_only:
            keys = set(state["trained"][chosen])
            return {key: value for key, value in models[chosen].items() if key in keys}
        return models[chosen]

    def select(state: Any) -> Any:
        return {"models": {"main": weights_in(state)}}

    def load(path: Location) -> Any:
        # Ranks that read different parts must not pass over different checkpoints.
        ranks = everyone() if targets.are_sharded else Ranks()
        return store.together(ranks, lambda: store.read(path, own, targets, select=select))

    if files := pretrained.files_of(location):
        return weights_in(pretrained.read(files, targets))  # type: ignore[no-any-return]
    _, state = finding.load_first(location, load)
    return codec.decode(state["models"]["main"])  # type: ignore[no-any-return]


def load_weights(
    model: nn.Module, source: PathOrUrl, *, name: str | None = None, strict: bool = True
) -> dict[str, str]:
    """Load weights, and nothing else, into a model that may be compiled, wrapped or sharded::

        load_weights(model, "result")        # the newest checkpoint of that run
        load_weights(model, "result/best")   # the one that KeepBest chose

    Args:
        source: A checkpoint, a run's folder, a saved ``state_dict``, a safetensors file or a
            folder that ``save_pretrained`` wrote, as a path or a URL.
        name: Which of the checkpoint's models. The default is the only one, or "main".
        strict: With False, load the keys that fit and leave the others.

    Returns:
        The keys that were left, each with the reason.
    """
    weights, left = fitting_weights(model, source, name, strict)
    states.load_new_weights(model, weights)
    return left


def fitting_weights(
    model: nn.Module, source: PathOrUrl, name: str | None = None, strict: bool = True
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the weights that `load_weights` would load, and the keys that it would leave."""
    weights = read_weights(source, name, model)
    states.materialize(model, weights)
    weights = states.plain_keys(weights, model)
    left = states.differences(model, weights)
    fitting = [(key, value) for key, value in weights.items() if key not in left]
    # safetensors files hold tied weights under one of their names.
    named = model.named_parameters(remove_duplicate=False)
    own = {modules.plain_name(model, key): parameter for key, parameter in named}
    covered = {own[key] for key, _ in fitting if key in own}
    left = {k: why for k, why in left.items() if k in weights or own.get(k) not in covered}
    if left and (strict or not fitting):
        cure = (
            "load_weights with strict=False loads the keys that fit." if fitting else "No key fits."
        )
        raise ValueError(f"{source} does not fit the model:{states.list_differences(left)}\n{cure}")
    return walk.rebuild(weights, fitting), left


def export_safetensors(
    source: PathOrUrl,
    destination: PathOrUrl,
    *,
    name: str | None = None,
    trained_only: bool = False,
) -> None:
    """Write one model's weights from a checkpoint or a run's folder as a safetensors file.

    Args:
        source, name: As for `load_weights`.
        destination: A path or a URL.
        trained_only: Whether to write only the parameters that the run trained, such as a LoRA
            adapter. ``load_weights(model, destination, strict=False)`` loads those.
    """
    target = storage.location(destination)
    pretrained.write(target, read_weights(source, name, trained_only=trained_only))
    target.wait()
