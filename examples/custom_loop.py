"""digits.py with a loop of your own. The manager gives it the same extensions and exact resume."""

import torch
import torch.nn.functional as F
from digits import digits_loaders, digits_model, parse_arguments

import ppx_hooks as ppx
from ppx_hooks import extensions as ext


def main():
    args = parse_arguments(__doc__, "result/custom_loop")
    torch.manual_seed(0)
    model = digits_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    train, val = digits_loaders()

    manager = ppx.ExtensionsManager(
        model, optimizer, args.epochs, iters_per_epoch=len(train), out_dir=args.out
    )
    metrics = {"accuracy": ppx.metrics.accuracy}
    manager.extend(ppx.Evaluator(ppx.Handler(F.cross_entropy), model, metrics=metrics, loader=val))
    manager.extend(ext.LRScheduler(scheduler))
    manager.extend(ext.LogReport())
    manager.extend(ext.PrintReport(["epoch", "train/loss", "val/loss", "val/accuracy", "lr"]))
    manager.extend(ext.ProgressBar())
    manager.extend(ext.Checkpoint())

    train = manager.resumable(train)
    while not manager.stop_trigger:
        for images, labels in train:
            with manager.run_iteration():
                optimizer.zero_grad()
                loss = F.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                ppx.report({"train/loss": loss})


if __name__ == "__main__":
    main()
