"""Search a digit classifier's hyperparameters with Optuna, which prunes the poor trials early."""

import optuna
import torch
import torch.nn.functional as F
from common import make_parser, parse, positive
from digits import digits_loaders, digits_model

import ppx_hooks as ppx
from ppx_hooks import extensions as ext


def parse_arguments():
    parser = make_parser(__doc__, "result/sweep")
    parser.add_argument("--trials", type=positive, default=30, help="in all, over every start")
    parser.add_argument("--epochs", type=positive, default=10, help="the most in a trial")
    return parse(parser, trials=6, epochs=2)


def prepare(trial):
    """Return the trial's model and optimizer."""
    torch.manual_seed(0)
    model = digits_model()
    rate = trial.suggest_float("lr", 1e-4, 1, log=True)
    decay = trial.suggest_float("weight_decay", 1e-4, 1, log=True)
    return model, torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=decay)


def train(args, trial, model, optimizer):
    def prune(manager):
        trial.report(manager.observation["val/loss"], manager.epoch)
        if trial.should_prune():
            manager.stop("Optuna pruned it")

    handler = ppx.Handler(F.cross_entropy)
    trainer = ppx.Trainer(
        handler,
        models=model,
        optimizers=optimizer,
        evaluator=ppx.Evaluator(handler, model, metrics={"accuracy": ppx.metrics.accuracy}),
        max_epochs=args.epochs,
        out_dir=args.out / f"trial_{trial.number}",
        device=args.device,
        extensions=[ext.LogReport()],
        config=trial.params,
    )
    trainer.extend(prune, trigger=(1, "epoch"))
    trainer.run(*digits_loaders())
    if trainer.manager.stop_reason:
        raise optuna.TrialPruned
    return trainer.manager.observation["val/loss"]


def main():
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    journal = optuna.storages.journal.JournalFileBackend(str(args.out / "study.log"))
    study = optuna.create_study(
        study_name="digits",
        storage=optuna.storages.JournalStorage(journal),
        load_if_exists=True,
        pruner=optuna.pruners.MedianPruner(n_startup_trials=args.trials // 3),
    )
    # With one seed, a study that goes on would try its first values again.
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))
    study.optimize(
        lambda trial: train(args, trial, *prepare(trial)),
        n_trials=max(args.trials - len(study.trials), 0),
        catch=FloatingPointError,  # A trial that diverges has failed, and the search goes on.
    )
    print(f"Trial {study.best_trial.number}: loss {study.best_value:.4f}, {study.best_params}")


if __name__ == "__main__":
    main()
