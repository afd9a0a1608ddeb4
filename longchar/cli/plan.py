"""Show what a run will need, without the hardware.

example:
  longchar plan --config=pretrain:base --devices=64 --device=v5e
"""

import argparse

from longchar.cli.config_flags import add_config_argument, read_config_flags
from longchar.cli.process import start_process
from longchar.errors import UserError
from longchar.limits import PLANNED_DEVICES
from longchar.settings import unknown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    add = parser.add_argument
    add("--devices", type=int, default=1, help="how many chips")
    add("--device", default="v5e", help="v4, v5e (the default), v5p, v6e, a100, h100 or h200")
    add(
        "--utilization",
        type=float,
        default=0.4,
        help="the share of peak FLOPs that arithmetic alone reaches",
    )


def run(flags: argparse.Namespace) -> None:
    if not (0 < flags.devices <= PLANNED_DEVICES and 0 < flags.utilization <= 1):
        raise UserError(f"--devices is from 1 to {PLANNED_DEVICES}, and --utilization from 0 to 1")
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", flags.devices)
    start_process()
    from longchar.hardware import ACCELERATORS
    from longchar.training.plan import plan

    if (name := flags.device.lower()) not in ACCELERATORS:
        raise unknown("device", name, ACCELERATORS)
    settings = read_config_flags(flags.config, flags.overrides)
    settings.pop("sweep", None)
    for topic, value in plan(settings, ACCELERATORS[name], flags.utilization).items():
        print(f"{topic:18} {value}")
