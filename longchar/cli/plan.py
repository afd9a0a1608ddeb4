"""Show what a run will need, without the hardware.

examples:
  longchar plan --config=pretrain:base --devices=64 --device=v5e
  longchar plan --ladder=runs/scaling --hours=24 --devices=8 --device=h100
"""

import argparse
import math

from longchar.cli.config_flags import add_config_argument, read_config_flags
from longchar.cli.process import start_process
from longchar.errors import UserError
from longchar.limits import PLANNED_DEVICES
from longchar.paths import to_path
from longchar.settings import unknown

_SIZES = ("pretrain:tiny", "pretrain:small", "pretrain:base", "pretrain:large")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser, required=False)
    add = parser.add_argument
    add("--devices", type=int, default=1, help="how many chips")
    add("--device", default="v5e", help="v4, v5e (the default), v5p, v6e, a100, h100 or h200")
    add(
        "--utilization",
        type=float,
        default=0.4,
        help="the share of peak FLOPs that arithmetic alone reaches",
    )
    add("--hours", type=float, help="a budget, for which to suggest a size and a number of steps")
    add("--ladder", type=to_path, help="the folder of a scaling sweep, which --hours needs")


def run(flags: argparse.Namespace) -> None:
    if not (0 < flags.devices <= PLANNED_DEVICES and 0 < flags.utilization <= 1):
        raise UserError(f"--devices is from 1 to {PLANNED_DEVICES}, and --utilization from 0 to 1")
    has_budget = flags.hours is not None
    if has_budget != bool(flags.ladder) or not (flags.config or has_budget):
        raise UserError("give --config, or --hours and --ladder, or all three")
    if has_budget and not 0 < flags.hours < math.inf:
        raise UserError("--hours must be above 0")
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", flags.devices)
    start_process()
    from longchar.experiments.budget import spend
    from longchar.hardware import ACCELERATORS
    from longchar.training.plan import plan

    if (name := flags.device.lower()) not in ACCELERATORS:
        raise unknown("device", name, ACCELERATORS)
    device, specs = ACCELERATORS[name], [flags.config] if flags.config else _SIZES
    candidates = {spec: read_config_flags(spec, flags.overrides) for spec in specs}
    for settings in candidates.values():
        settings.pop("sweep", None)
    advice: dict[str, str] = {}
    if has_budget:
        flops = 3600 * flags.hours * flags.devices * device.flops * flags.utilization
        settings, advice = spend(flops, flags.devices, flags.ladder, candidates)
    for topic, value in (advice | plan(settings, device, flags.utilization)).items():
        print(f"{topic:18} {value}")
