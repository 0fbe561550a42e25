"""Train a classifier on scikit-learn's digits. Interrupt it and run it again: it goes on."""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext


def digits_loaders():
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    x, val_x, y, val_y = train_test_split(images, labels, stratify=labels, random_state=0)
    train = DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True)
    return train, DataLoader(TensorDataset(val_x, val_y), batch_size=128)


def digits_model():
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(32 * 4 * 4, 10),
    )


def parse_arguments(description, out):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", default=out, help="the run's folder (default: %(default)s)")
    parser.add_argument("--epochs", type=int, default=30)
    return parser.parse_args()


def main():
    args = parse_arguments(__doc__, "result/digits")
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
    trainer.extend(ext.LRScheduler(scheduler))
    trainer.extend(ext.LogReport())
    trainer.extend(ext.PrintReport(["epoch", "train/loss", "val/loss", "val/accuracy", "lr"]))
    trainer.extend(ext.ProgressBar())
    trainer.extend(ext.Checkpoint())
    trainer.run(*digits_loaders())


if __name__ == "__main__":
    main()
