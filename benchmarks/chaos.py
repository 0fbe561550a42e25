"""Train the language-model example on 2 ranks under faults from a seed, with nobody watching.

torchrun's agent restarts a job that fails, up to five times. The model is a small GPT-2 that starts
from random weights, so that a run takes seconds. With all faults, ppx_hooks must finish with a
validation loss within 2% of its clean run's.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from chaos_faults import KINDS, Faults
from chaos_trainers import TRAINERS, example
from matplotlib.figure import Figure
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

RESTARTS, EVERY = 5, 25


def make_model(folder):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([example.python_reference()], vocab_size=512, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(vocab_size=512, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def rank_main(trainer, faults):
    if os.environ["RANK"] == "0":
        (faults.folder / "restarts").write_text(os.environ["TORCHELASTIC_RESTART_COUNT"])
    try:
        TRAINERS[trainer](faults)
    except Exception as error:
        if not (faults.folder / "error").exists():  # The other rank only sees this one leave.
            (faults.folder / "error").write_text(f"{type(error).__name__}: {error}")
        raise


def launch(trainer, faults):
    """Do what torchrun does. The ranks are forked, which spares each life its imports."""
    with open(faults.folder / "output.txt", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    # Without a store of their own, the other trainers' ranks can fail to meet after a restart.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    place = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(
        1, 1, 2, run_id="chaos", max_restarts=RESTARTS, start_method="fork", **place
    )
    elastic_launch(config, rank_main)(trainer, faults)


@torch.no_grad()
def validation_loss(folder, loader):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    pairs = [(model(**b).loss, (b["labels"][:, 1:] != example.IGNORED).sum()) for b in loader]
    return float(sum(loss * count for loss, count in pairs) / sum(count for _, count in pairs))


def train(trainer, kinds, steps, seed, root):
    """Return the validation loss or else the error, the restarts, and the run's folder."""
    folder = root / f"{trainer} {steps} {'all' if len(kinds) > 1 else ''.join(kinds) or 'clean'}"
    folder.mkdir()
    options = {"model": root / "start", "out": folder / "run", "steps": steps, "every": EVERY}
    options |= {"context": 32, "batch-size": 4, "val-passages": 12, "lr": 3e-3}
    sys.argv[1:] = [f"--{name}={value}" for name, value in options.items()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "start")
    loader, held_out = example.make_loaders(example.parse_arguments(), tokenizer)
    faults = Faults(kinds, steps, seed, folder)
    random.seed(0)
    faults.choose_row(list(itertools.islice(loader.dataset, 16 * steps)))  # The rows of the run.
    agent = multiprocessing.get_context("fork").Process(target=launch, args=[trainer, faults])
    agent.start()
    agent.join()
    restarts = int((folder / "restarts").read_text())
    if agent.exitcode:
        return (folder / "error").read_text().splitlines()[0][:60], restarts, folder
    return validation_loss(folder / "run/model", held_out["val"]), restarts, folder


def outcome(result, clean):
    loss, restarts, _ = result
    if isinstance(loss, str):
        return f"**not done** after {restarts} restarts (first error: {loss})"
    after = f", {restarts} restart{'s' * (restarts > 1)}" if restarts else ""
    return (
        f"**ends with NaN weights**{after}" if loss != loss else f"{loss / clean - 1:+.1%}{after}"
    )


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def losses_in(path):
    """Return the loss by iteration. One that was skipped is NaN, which leaves a gap in a line."""
    rows = {row["iteration"]: row.get("train/loss") for row in read_lines(path)}
    return {n: rows.get(n) or torch.nan for n in range(1, max(rows) + 1)}


def draw(chaos, clean, path):
    """Draw the whole run, and beside it the divergence."""
    events = read_lines(chaos / "run/events.jsonl")
    first, last = next(event["skipped"] for event in events if event["kind"] == "rollback")
    # The example's stream has no state, so the run goes back in memory and its log goes on.
    losses = losses_in(chaos / "run/steps.jsonl")
    kept = {n: torch.nan if first <= n <= last else loss for n, loss in losses.items()}
    curves = [
        (losses_in(clean / "run/steps.jsonl"), "#b4b9c2", "a run without faults"),
        (kept, "#2a7f62", "kept"),
        ({n: losses[n] for n in range(first - 1, last + 1)}, "#c0392b", "abandoned"),
    ]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    whole, close = figure.subplots(1, 2, sharey=True, width_ratios=[5, 3])
    for axes in (whole, close):
        for losses, colour, label in curves:
            axes.plot(list(losses), list(losses.values()), color=colour, lw=1.2, label=label)
        axes.axvspan(first - 0.5, last + 0.5, color="#f2c14e", alpha=0.35, lw=0, label="given up")
        axes.set(xlabel="iteration", yscale="log")
        axes.spines[["top", "right"]].set_visible(False)
    close.set_xlim(first - 20, last + 25)
    whole.set_ylabel("training loss")
    whole.set_yticks([5, 10, 20, 40], ["5", "10", "20", "40"])
    whole.minorticks_off()
    figure.legend(
        *whole.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--faults", nargs="+", choices=[*KINDS, "all"], default=[*KINDS, "all"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--steps", type=int, default=600, help="for all faults; a single one gets 100"
    )
    parser.add_argument("--out", type=Path, help="a new folder, in which to keep the runs")
    parser.add_argument("--plot", type=Path, help="where to draw the run with all faults")
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.update(TOKENIZERS_PARALLELISM="false")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        root, cleans, is_met = args.out or Path(scratch), {}, True
        make_model(root / "start")
        print(f"| Fault | {' | '.join(args.trainers)} |\n|---|{'---|' * len(args.trainers)}")
        for fault in args.faults:
            kinds, steps = (KINDS, args.steps) if fault == "all" else ([fault], 4 * EVERY)
            cells = []
            for trainer in args.trainers:
                result = train(trainer, kinds, steps, args.seed, root)
                has_loss = isinstance(result[0], float) and result[0] == result[0]
                if has_loss and (trainer, steps) not in cleans:
                    cleans[trainer, steps] = train(trainer, [], steps, args.seed, root)
                clean = cleans.get((trainer, steps), [None])
                cells.append(outcome(result, clean[0]))
                if (trainer, fault) == ("ppx_hooks", "all"):
                    is_met = has_loss and abs(result[0] / clean[0] - 1) <= 0.02
                    if args.plot and has_loss:
                        draw(result[2], clean[2], args.plot)
            print(f"| {fault} | {' | '.join(cells)} |", flush=True)
    sys.exit(0 if is_met else "ppx_hooks has missed its target of 2%.")


if __name__ == "__main__":
    main()
