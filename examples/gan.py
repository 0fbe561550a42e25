"""Train a GAN on Fashion-MNIST. Interrupt it and run it again: it goes on."""

from pathlib import Path

import torch
import torch.nn.functional as F
from common import FASHION_MNIST, make_parser, parse, positive, read_fashion_mnist
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

NOISE = 64


def make_generator():
    return nn.Sequential(
        nn.Linear(NOISE, 64 * 7 * 7, bias=False),
        nn.Unflatten(1, (64, 7, 7)),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.ConvTranspose2d(64, 32, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.ConvTranspose2d(32, 1, 4, stride=2, padding=1),
        nn.Tanh(),
    )


def make_discriminator():
    return nn.Sequential(
        nn.Conv2d(1, 32, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(32, 64, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 1),
    )


def step(manager, batch):
    """Update the discriminator, then the generator, with the non-saturating loss."""
    generator, discriminator = manager.raw_models["g"], manager.raw_models["d"]

    def fakes_like(real):
        return generator(torch.randn(len(real), NOISE, device=real.device))

    def d_loss(real):
        with torch.no_grad():
            fake = fakes_like(real)
        return F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake)).mean()

    def g_loss(real):
        return F.softplus(-discriminator(fakes_like(real))).mean()

    update = manager.trainer.handler.update
    return {"d_loss": update("d", d_loss), "g_loss": update("g", g_loss)}


def sampler(generator, board):
    """Return an extension that draws 4 by 12 images with the averaged generator."""
    # The same each time, to show how the images change.
    noise = torch.randn(4 * 12, NOISE, generator=torch.Generator().manual_seed(0))

    def draw_samples(manager):
        with manager.evaluating(), torch.no_grad():
            images = generator.eval()(noise.to(manager.device))
            generator.train()
        pixels = ((images + 1) * 127.5).round().byte().cpu()
        grid = pixels.view(4, 12, 28, 28).transpose(1, 2).reshape(4 * 28, 12 * 28).numpy()
        board.writer.add_image("samples", grid, dataformats="HW")
        folder = manager.out_dir / "samples"
        folder.mkdir(exist_ok=True)
        Image.fromarray(grid).save(folder / f"epoch_{manager.epoch:03}.png")

    return draw_samples


def parse_arguments():
    parser = make_parser(__doc__, "result/gan")
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="the IDX files' folder")
    parser.add_argument("--epochs", type=positive, default=6, help="passes over the images")
    parser.add_argument("--images", type=positive, default=60000, help="the most images to use")
    return parse(parser, epochs=2, images=640)


def main():
    args = parse_arguments()
    out, epochs = args.out, args.epochs
    torch.manual_seed(0)
    images, _ = read_fashion_mnist(args.data, "train", args.images)
    models = {"g": make_generator().to(args.device), "d": make_discriminator().to(args.device)}
    adams = {k: torch.optim.Adam(m.parameters(), 5e-4, (0.5, 0.999)) for k, m in models.items()}

    handler = ppx.Handler(step=step)
    trainer = ppx.Trainer(handler, models=models, optimizers=adams, max_epochs=epochs, out_dir=out)
    board = ext.TensorBoard()
    trainer.extend(ext.EMA(0.995, model="g", warmup=True))
    trainer.extend(board, trigger=(100, "iteration"))
    trainer.extend(sampler(models["g"], board), trigger=(1, "epoch"))
    trainer.extend(ext.LogReport())
    trainer.extend(ext.PrintReport(["epoch", "train/d_loss", "train/g_loss"]))
    trainer.extend(ext.ProgressBar())
    trainer.extend(ext.Checkpoint(), trigger=(0.25, "epoch"))
    trainer.run(DataLoader(images, batch_size=64, shuffle=True))


if __name__ == "__main__":
    main()
