"""The arguments of the command, and how its results and errors reach the user."""

import argparse
import importlib
import json
import math
import signal
import sys
from collections.abc import Sequence

from ppx_hooks._support.console.messages import printable
from ppx_hooks._support.console.secrets import masked

_RUN = "a run's out_dir: a folder, or a URL such as s3://bucket/run"


def _at_least(least: int) -> object:
    def whole(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {least}")
        return int(text)

    return whole


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be 0 or more seconds")
    return float(text)


class _Version(argparse.Action):
    """Looks the release up only when it is asked for, since that takes a while."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print("ppx_hooks", importlib.import_module("importlib.metadata").version("ppx_hooks"))
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    """Return the parser. Each subcommand's `module` has its ``run`` and its ``show``."""
    parser = argparse.ArgumentParser("ppx", description="Look at, steer and check training runs.")
    parser.add_argument("--version", action=_Version, nargs=0, help="name the release and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, module: str, text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(module=f"ppx_hooks.cli.{module}")
        return command

    status = add("status", "status", "Show whether a run is alive, and how far it has come.")
    status.add_argument("run", metavar="RUN", help=_RUN)
    status.add_argument("--all", action="store_true", help="show every value and every life")

    compare = add("compare", "compare", "Show the settings that differ beside the runs' scores.")
    compare.add_argument("runs", metavar="RUN", nargs="+", help=f"{_RUN}; or a folder of runs")
    compare.add_argument(
        "-k", "--key", action="append", help="a score to show, or a pattern such as 'val/*'"
    )
    order = compare.add_mutually_exclusive_group()
    order.add_argument("--min", metavar="KEY", help="sort by each run's lowest value of KEY")
    order.add_argument("--max", metavar="KEY", help="sort by each run's highest value of KEY")
    compare.add_argument(
        "--plot", metavar="FILE", nargs="?", const="compare.png", help="draw the curves as well"
    )

    for name, text in [
        ("save", "Have a live run save a checkpoint and go on."),
        ("stop", "Have a live run save a checkpoint and exit."),
    ]:
        request = add(name, "requests", text)
        request.add_argument("run", metavar="RUN", help=_RUN)
        request.add_argument(
            "--timeout",
            type=_seconds,
            default=600.0,
            metavar="SECONDS",
            help="how long to wait for the run; 0 only leaves the request (default: 600)",
        )

    verify = add("verify", "verify", "Read every checkpoint of a run, and name the damaged ones.")
    verify.add_argument("run", metavar="RUN", help=f"{_RUN}; or one checkpoint")

    export = add("export", "export", "Write a model's weights as a safetensors file.")
    export.add_argument("run", metavar="RUN", help=f"{_RUN}; or one checkpoint")
    export.add_argument("file", metavar="FILE", help="a path or a URL that ends in .safetensors")
    export.add_argument("--best", action="store_true", help="take KeepBest's, not the newest")
    export.add_argument("--model", metavar="NAME", help="which model, if the run has several")
    export.add_argument(
        "--trained-only", action="store_true", help="only what was trained, such as an adapter"
    )

    check = add("check", "check", "Rehearse a script, to see that it resumes exactly.")
    for option, least, default, text in [
        ("--updates", 2, 10, "the updates to make, half of them after the checkpoint"),
        ("--eval-batches", 1, 2, "the batches of each evaluation"),
    ]:
        kind: object = _at_least(least)
        help = f"{text} (default: {default})"
        check.add_argument(option, type=kind, default=default, metavar="N", help=help)  # type: ignore[arg-type]
    check.add_argument(
        "script", metavar="SCRIPT", help="a Python file, or a launcher like torchrun"
    )
    check.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="its arguments")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. It returns 0, 1 if the result is bad news, or 2 if there is no result."""
    options = make_parser().parse_args(argv)
    module = importlib.import_module(options.module)
    try:
        result = module.run(options)
        if options.json:
            print(json.dumps(result, indent=2), flush=True)
        else:
            module.show(result, options)
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        sys.stdout = None
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, ValueError, TypeError, ImportError) as error:
        print(f"ppx {options.command}: {printable(masked(str(error)))}", file=sys.stderr)
        if options.json:
            print(json.dumps({"error": masked(str(error))}))
        return 2
    return 0 if result.get("ok", True) else 1
