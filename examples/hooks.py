"""The digits classifier, set up with method-style hooks and a StateHook."""

import logging

import torch
import torch.nn.functional as F
from digits import digits_loaders, digits_model, parse_arguments

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks import hooks


class HardestDigit(hooks.BaseHook):
    """ColossalAI's style: a method for each moment. It counts the mistakes of an evaluation."""

    def before_test(self, trainer):
        trainer.states["mistakes"] = torch.zeros(10, dtype=torch.int64)

    def after_test_iter(self, trainer, output, label, loss):
        trainer.states["mistakes"] += label[output.argmax(1) != label].bincount(minlength=10)

    def after_train(self, trainer):
        mistakes = trainer.states["mistakes"]
        print(f"The hardest digit is {mistakes.argmax()}. Mistakes by digit: {mistakes.tolist()}")


class Orthogonal(hooks.InitializationHook):
    """xpmir's style: `before` and `after`. A checkpoint is restored later, and so wins."""

    def after(self, context):
        torch.nn.init.orthogonal_(context.models["main"][-1].weight)


class RampDropout(hooks.StateHook):
    """Inferno's style: it acts on a module whenever that runs. Its buffers are saved."""

    def __init__(self, dropout, passes):
        super().__init__(dropout, eval_update=False, as_prehook=True)
        self.full, self.passes = dropout.p, passes
        self.register_buffer("made", torch.tensor(0))

    def hook(self, module):
        self.made += 1
        module.p = self.full * min(1, self.made.item() / self.passes)
        ppx.report({"dropout": module.p})


def right_answers(output, label):
    return (output.argmax(1) == label).sum()


def main():
    args = parse_arguments(__doc__, "result/hooks")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    logger = logging.getLogger("digits")
    torch.manual_seed(0)
    model = digits_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    handler = ppx.Handler(F.cross_entropy)
    trainer = ppx.Trainer(
        handler,
        models=model,
        optimizers=optimizer,
        evaluator=ppx.Evaluator(handler, model),
        max_epochs=args.epochs,
        out_dir=args.out,
    )
    trainer.extend(HardestDigit(priority=10))
    trainer.extend(Orthogonal())
    trainer.extend(RampDropout(model[5], passes=200))
    trainer.extend(hooks.Clamp(model, "6.weight", -0.5, 0.5))
    trainer.extend(hooks.AccuracyHook(right_answers))
    trainer.extend(hooks.ThroughputHook(ignored_steps=5))
    trainer.extend(hooks.LRSchedulerHook(scheduler, by_epoch=True))
    trainer.extend(hooks.LogMetricByEpochHook(logger))
    trainer.extend(hooks.LogTimingByEpochHook(logger=logger, interval=10))
    trainer.extend(hooks.LogMemoryByEpochHook(logger, interval=10, log_eval=False))
    trainer.extend(hooks.TensorboardHook(f"{args.out}/tensorboard"), trigger=(10, "iteration"))
    trainer.extend(hooks.SaveCheckpointHook(interval=5))
    trainer.extend(ext.PlotReport(x_key="epoch"))
    trainer.run(*digits_loaders())


if __name__ == "__main__":
    main()
