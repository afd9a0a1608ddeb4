"""Parses the command line, and turns a user's mistake into one line on standard error."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence

from longchar.cli.hosts import failing_together, join_hosts
from longchar.cli.process import keep_freed_memory
from longchar.cli.signals import stopping_on_signals
from longchar.errors import UserError
from longchar.registry import import_plugin
from longchar.terminal import printable, reporting_silences

# Each module has `add_arguments` and `run`, and imports JAX only in `run`, to keep --help quick.
COMMANDS = (
    *("train", "eval", "sweep", "report", "noise"),
    *("predict", "embed", "fill", "segment", "export", "plan"),
)


def main(arguments: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    with stopping_on_signals():
        _run(_parse(arguments))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "longchar",
        description="Tokenizer-free Transformers for long documents.",
        epilog="To begin: longchar train --config=quickstart --workdir=runs/quickstart",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"longchar.cli.{name}")
        command = commands.add_parser(
            name,
            help=str(module.__doc__).splitlines()[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.add_argument(
            "--plugin",
            action="append",
            default=[],
            metavar="FILE_OR_MODULE",
            help="your own Python that adds a task, an output, an objective or a front end",
        )
        command.set_defaults(run=module.run)
    flags, overrides = parser.parse_known_args(arguments)
    if overrides and "config" not in flags:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    flags.overrides = overrides
    return flags


def _run(flags: argparse.Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that lack a character.
    with _explaining_failures():
        has_hosts = join_hosts(flags)
    with (
        failing_together() if has_hosts else contextlib.nullcontext(),
        _explaining_failures(),
        reporting_silences(f"running {flags.command}"),
    ):
        for name in flags.plugin:
            import_plugin(name)
        flags.run(flags)
        sys.stdout.flush()


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. What is still buffered has nowhere to go.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (UserError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except (MemoryError, RuntimeError, ValueError) as error:
        # XLA has no class for this failure, only a status in its message.
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit(
            f"error: out of memory ({printable(str(error)[:200])}); try shorter inputs, or in "
            "training, train.accumulation, model.remat or mesh.fsdp"
        )
    except KeyboardInterrupt:
        sys.exit(130)
