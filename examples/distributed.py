"""digits.py with one more line. Run it with `python`, or with `torchrun --nproc-per-node 2`."""

import torch
import torch.nn.functional as F
from digits import digits_loaders, digits_model, parse_arguments

import ppx_hooks as ppx
from ppx_hooks import extensions as ext


def main():
    args = parse_arguments(__doc__, "result/distributed")
    torch.manual_seed(0)
    model = digits_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    handler = ppx.Handler(F.cross_entropy)
    evaluator = ppx.Evaluator(handler, model, metrics={"accuracy": ppx.metrics.accuracy})
    trainer = ppx.Trainer(
        handler,
        models=model,
        optimizers=optimizer,
        evaluator=evaluator,
        max_epochs=args.epochs,
        out_dir=args.out,
        config=args,
    )
    trainer.extend(ext.Distribute())  # Or Distribute("fsdp"), to shard the model too.
    trainer.extend(ext.LRScheduler(scheduler))
    trainer.extend(ext.LogReport())
    trainer.extend(ext.PrintReport(["epoch", "iteration", "train/loss", "val/accuracy"]))
    trainer.extend(ext.ProgressBar())
    trainer.extend(ext.Checkpoint())
    trainer.run(*digits_loaders())


if __name__ == "__main__":
    main()
