"""Train on two hosts through dead machines and a cut link, and compare with the straight run.

    sudo python benchmarks/two_hosts.py [--ranks-per-host 2] [--strategy fsdp]

A host is a network namespace with a torchrun agent. One veth pair joins the two, and they have no
other route. Like a scheduler, the soak starts an agent again whenever it has failed. It needs root,
iproute2 and nftables.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

ADDRESSES = "192.0.2.1", "192.0.2.2"  # A range that is reserved for examples.
TIMEOUT = 20  # The seconds that a rank waits for the others.
PATIENCE = 400  # The seconds in which a run must get from one fault to the next.
UPDATES_PER_FAULT = 30
STRATEGIES = {
    "ddp": {},
    "fsdp": {"strategy": "fsdp"},
    "hybrid": {"mesh": {"replicate": 2, "shard": -1}},
}


class Noisy(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        inputs = torch.randn(16, generator=torch.Generator().manual_seed(index))
        return inputs + 0.1 * torch.randn(16) + 0.1 * random.random(), inputs[:4].argmax()


def train(folder, strategy, updates):
    """What each rank runs."""
    torch.manual_seed(0)
    random.seed(0)
    layers = nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 4)
    model, handler = nn.Sequential(*layers), ppx.Handler(F.cross_entropy, accumulate=2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    evaluator = ppx.Evaluator(handler, model), (11, "iteration")
    options = {"evaluator": evaluator, "max_iterations": updates, "out_dir": folder / "run"}
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **options)
    trainer.extend(ext.Distribute(timeout=TIMEOUT, **STRATEGIES[strategy]))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))
    trainer.extend(ext.EMA(0.9))
    trainer.extend(ext.LogReport(), trigger=(3, "iteration"))
    trainer.extend(ext.KeepBest("val/loss", "min"))
    trainer.extend(ext.Checkpoint(keep=2), trigger=(7, "iteration"))

    def show_progress(manager):
        if manager.ranks.is_main:
            with (folder / "progress").open("a") as file:
                print(manager.iteration, file=file)
        time.sleep(0.05)  # The soak must find time for its next fault.

    trainer.extend(show_progress)
    trainer.run(DataLoader(Noisy(500), 8, shuffle=True), DataLoader(Noisy(45), 8))


def shell(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


class Host:
    """A network namespace, and the agent in it."""

    def __init__(self, number):
        self.number, self.name = number, f"ppx-{os.getpid()}-{number}"
        self.inside = "ip", "netns", "exec", self.name
        self.agent = None

    def start(self, folder, ranks, arguments):
        # The agent's own limits are shortened from minutes, so that the soak takes less time.
        limits = f"is_host={int(self.number == 0)},read_timeout=30,join_timeout=90,close_timeout=5"
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=9"]
        launcher += [f"--nproc-per-node={ranks}", f"--local-addr={ADDRESSES[self.number]}"]
        launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29500"]
        launcher += [f"--rdzv-id={folder.name}", f"--rdzv-conf={limits}"]
        # The ranks must find the right interface by themselves.
        environment = {k: v for k, v in os.environ.items() if not k.endswith("_SOCKET_IFNAME")}
        with (folder / f"host{self.number}.log").open("a") as log:
            self.agent = subprocess.Popen(
                [*self.inside, *launcher, __file__, *arguments],
                env=environment | {"OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
            )

    def kill(self):
        """End every process in the namespace. Only the soak has started any there."""
        for _ in range(50):  # The agent may start a rank just as it is killed.
            processes = shell("ip", "netns", "pids", self.name).split()
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(process), signal.SIGKILL)
            if self.agent is not None:
                self.agent.wait()
            if not processes:
                return
            time.sleep(0.1)

    @contextlib.contextmanager
    def cut_off(self):
        """Drop all packets on the host's link for a block. Neither end is told."""
        rules = """table inet cut {
            chain in { type filter hook input priority 0; iifname "eth0" drop; }
            chain out { type filter hook postrouting priority 0; oifname "eth0" drop; }
        }"""
        shell(*self.inside, "nft", "-f", "-", input=rules)
        yield
        shell(*self.inside, "nft", "delete", "table", "inet", "cut")


@contextlib.contextmanager
def two_hosts():
    with contextlib.ExitStack() as stack:
        first, second = hosts = Host(0), Host(1)
        for host in hosts:
            shell("ip", "netns", "add", host.name)
            stack.callback(shell, "ip", "netns", "delete", host.name)
            stack.callback(host.kill)
        pair = "type", "veth", "peer", "name", "eth0", "netns", second.name
        shell("ip", "-n", first.name, "link", "add", "eth0", *pair)
        for host, address in zip(hosts, ADDRESSES, strict=True):
            shell("ip", "-n", host.name, "address", "add", f"{address}/30", "dev", "eth0")
            for link in ("lo", "eth0"):
                shell("ip", "-n", host.name, "link", "set", link, "up")
        yield hosts


def die(host):
    """A machine that dies closes no connection."""
    with host.cut_off():
        host.kill()
        time.sleep(5)


def cut(host, seconds):
    with host.cut_off():
        time.sleep(seconds)


FAULTS = {
    "short-cut": lambda hosts: cut(hosts[1], 6),
    "second-host-dies": lambda hosts: die(hosts[1]),
    "long-cut": lambda hosts: cut(hosts[1], TIMEOUT + 10),
    "first-host-dies": lambda hosts: die(hosts[0]),  # It holds the rendezvous.
    "preemption": lambda hosts: hosts[1].agent.terminate(),
}


class Run:
    """One training, from its first update to its last."""

    def __init__(self, hosts, folder, ranks, strategy, updates):
        self.hosts, self.folder = hosts, folder
        self._launch = folder, ranks, ["--train", str(folder), strategy, str(updates)]
        folder.mkdir()
        (folder / "progress").touch()
        for host in hosts:
            host.start(*self._launch)

    @property
    def updates(self):
        """The iteration of each update that has been made, also of those that were lost."""
        return list(map(int, (self.folder / "progress").read_text().split()))

    def until(self, is_reached):
        deadline = time.monotonic() + PATIENCE
        while not is_reached():
            if time.monotonic() > deadline:
                raise TimeoutError(f"The run has stalled. See the logs in {self.folder}.")
            for host in self.hosts:
                if host.agent.poll():
                    host.kill()
                    host.start(*self._launch)
            time.sleep(0.1)

    def suffer(self, fault, at):
        """Inject a fault at an iteration, and wait until the run has got well past it."""
        self.until(lambda: max(self.updates, default=0) >= at)
        began, before = time.monotonic(), len(self.updates)
        FAULTS[fault](self.hosts)
        self.until(lambda: max(self.updates) >= at + UPDATES_PER_FAULT // 2)
        since = self.updates[before - 1 :]
        repeated = len(since) - 1 - (since[-1] - since[0])
        print(
            f"| {fault} | {since[0]} | {repeated} | {time.monotonic() - began:.0f} s |", flush=True
        )

    def outcome(self):
        self.until(lambda: all(host.agent.poll() == 0 for host in self.hosts))
        state = ppx.load_checkpoint(self.folder / "run")
        rows = map(json.loads, (self.folder / "run/log.jsonl").read_text().splitlines())
        return {
            "iteration": state["iteration"],
            "weights": state["models"],
            "optimizer": state["optimizers"]["main"]["state"],
            "average": state["extensions"]["EMA"]["extension"]["main"]["values"],
            "best": ppx.load_checkpoint(self.folder / "run/best")["models"],
            "log": [{key: row[key] for key in row.keys() - {"elapsed_time"}} for row in rows],
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks-per-host", type=int, default=1)
    parser.add_argument("--strategy", choices=STRATEGIES, default="ddp")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train(Path(args.train[0]), args.train[1], int(args.train[2]))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # The namespaces must be removed.
    folder = Path(tempfile.mkdtemp(prefix="two_hosts_"))
    print(f"The runs and their logs are in {folder}.\n")
    updates = UPDATES_PER_FAULT * (len(args.faults) + 1)
    with two_hosts() as hosts:
        settings = args.ranks_per_host, args.strategy, updates
        straight = Run(hosts, folder / "straight", *settings).outcome()
        run = Run(hosts, folder / "faulty", *settings)
        print("| Fault | At update | Updates made again | Until it trained on |\n|---|---|---|---|")
        for number, fault in enumerate(args.faults, 1):
            run.suffer(fault, UPDATES_PER_FAULT * number - 10)
        torch.testing.assert_close(run.outcome(), straight, rtol=0, atol=0)
    assert straight["iteration"] == updates
    print("\nThe weights, the optimizer, the average, the best weights and the log are identical.")
    return None


if __name__ == "__main__":
    main()
