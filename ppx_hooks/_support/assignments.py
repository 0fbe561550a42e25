"""Refuse an assignment that looks like a setting, and that nothing would read."""

import difflib

_STOP = "To end a run early, call manager.stop()."
_HANDLER = (
    "It is a setting of the Handler. Only accumulate, clip_norm and its loss can be assigned."
)
_LIMIT = f"Pass the limit to the constructor. {_STOP} A higher limit continues from a Checkpoint."
_CONSTRUCTOR = "It is settled when the run is built, so pass it to the constructor."
_CURES = {
    **dict.fromkeys(("max_epochs", "max_iterations", "max_steps", "stop_trigger"), _LIMIT),
    **dict.fromkeys(("should_stop", "should_terminate", "stop_training", "stopped"), _STOP),
    **dict.fromkeys(("accumulate", "clip_norm", "precision", "loss_fn", "compile"), _HANDLER),
    **dict.fromkeys(("compute_loss", "trim", "max_tokens"), _HANDLER),
    **dict.fromkeys(("lr", "learning_rate"), "Set it in the optimizer's param_groups."),
    **dict.fromkeys(("train_loader", "val_loader", "train_len", "eval_len"), "Pass it to run()."),
    **dict.fromkeys(("optimizer", "optimizers"), "Use trainer.set_optimizer()."),
    **dict.fromkeys(("model", "models", "handler", "evaluator", "evaluators"), _CONSTRUCTOR),
    **dict.fromkeys(("out_dir", "device", "config", "state_objects", "profile"), _CONSTRUCTOR),
    **dict.fromkeys(("metrics", "loader", "transform_model"), _CONSTRUCTOR),
    "extensions": "Use extend().",
}


def check_assignment(owner: object, name: str) -> None:
    """Raise if `name` is a setting or a misspelling of one, and `owner` has no such attribute.

    Any other new attribute is a value of the script's own, as programs for ppe keep them.
    """
    if name.startswith("_") or name in vars(owner) or hasattr(type(owner), name):
        return
    if close := difflib.get_close_matches(name, _CURES, n=1, cutoff=0.9):
        raise AttributeError(
            f"Assigning to {name} of the {type(owner).__name__} would have no effect. "
            f"{_CURES[close[0]]}"
        )
