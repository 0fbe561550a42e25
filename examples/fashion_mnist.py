"""Train a small CNN on Fashion-MNIST. Interrupt it and run it again: it goes on."""

import random
from pathlib import Path

import torch
import torch.nn.functional as F
from common import (
    FASHION_MNIST,
    make_parser,
    parse,
    positive,
    read_fashion_mnist,
    warm_up_then_decay,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext


class Augmented(TensorDataset):
    """Shifts and mirrors images at random. A checkpoint holds each worker's random state."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        down, right = random.randint(-1, 1), random.randint(-1, 1)
        image = F.pad(image, (right, -right, down, -down), value=-1)
        return image.flip(-1) if random.random() < 0.5 else image, label


def make_loaders(args):
    train = Augmented(*read_fashion_mnist(args.data, "train", args.images))
    test = TensorDataset(*read_fashion_mnist(args.data, "t10k", args.images))
    return DataLoader(train, 64, shuffle=True, num_workers=args.workers), DataLoader(test, 128)


def make_model():
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()

    head = nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)
    return nn.Sequential(*block(1, 32), *block(32, 64), *head)


def parse_arguments():
    parser = make_parser(__doc__, "result/fashion_mnist")
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="the IDX files' folder")
    parser.add_argument("--epochs", type=positive, default=10, help="passes over the images")
    parser.add_argument("--images", type=positive, default=60000, help="the most to use of a set")
    parser.add_argument("--workers", type=int, default=2, help="the loader's processes")
    return parse(parser, epochs=2, images=1280)


def main():
    args = parse_arguments()
    out, epochs = args.out, args.epochs
    torch.manual_seed(0)
    random.seed(0)
    train_loader, test_loader = make_loaders(args)
    model = make_model().to(args.device, memory_format=torch.channels_last)
    adam = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.05)
    scheduler = warm_up_then_decay(adam, epochs * len(train_loader))

    handler = ppx.Handler(F.cross_entropy)
    test = ppx.Evaluator(handler, model, metrics={"accuracy": ppx.metrics.accuracy}, prefix="test")
    trainer = ppx.Trainer(
        handler, models=model, optimizers=adam, evaluator=test, max_epochs=epochs, out_dir=out
    )
    trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))
    trainer.extend(ext.LogReport())
    trainer.extend(ext.PrintReport(["epoch", "train/loss", "test/loss", "test/accuracy", "lr"]))
    trainer.extend(ext.ProgressBar())
    trainer.extend(ext.Checkpoint(), trigger=(0.25, "epoch"))
    trainer.run(train_loader, test_loader)


if __name__ == "__main__":
    main()
