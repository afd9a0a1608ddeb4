"""Settings of the whole process, which a command may make and a library must not."""

import argparse
import ctypes
import importlib.util
import logging
import platform

from longchar.cache import cache_folder, prune_cache
from longchar.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("many hosts, which all run the same command").add_argument
    add("--multi_host", action="store_true", help="find the others, on a TPU slice or under Slurm")
    add("--coordinator", metavar="ADDRESS:PORT", help="elsewhere: where host 0 listens")
    add("--hosts", type=int, help="with --coordinator: how many there are")
    add("--host", type=int, help="with --coordinator: which one this is, from 0")


def start_process(host_flags: argparse.Namespace | None = None) -> None:
    import jax

    if host_flags:
        _join_hosts(host_flags)
    log = logging.getLogger("longchar")
    if not any(isinstance(handler, logging.StreamHandler) for handler in log.handlers):
        log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if jax.process_index() == 0 else logging.ERROR)
    log.propagate = False
    # Orbax logs a traceback from every thread of a failed save, which is then reported once.
    for name in "absl", "asyncio":
        logging.getLogger(name).setLevel(logging.CRITICAL)
    prune_cache(cache_folder(""))
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _join_hosts(flags: argparse.Namespace) -> None:
    import jax

    explicit = flags.coordinator, flags.hosts, flags.host
    if jax.distributed.is_initialized() or (explicit == (None,) * 3 and not flags.multi_host):
        return
    if explicit != (None,) * 3 and (None in explicit or not 0 <= flags.host < flags.hosts):
        raise UserError("give --coordinator, --hosts, and a --host from 0 to one less than that")
    # Processes on one machine have no need to listen on its network.
    is_loopback = (flags.coordinator or "").startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            flags.coordinator,
            flags.hosts,
            flags.host,
            cluster_detection_method="deactivate" if flags.coordinator else None,
            coordinator_bind_address=flags.coordinator if is_loopback else None,
        )
    except ValueError as error:
        raise UserError(f"found no cluster to join: {error}") from None


def keep_freed_memory() -> None:
    """On a CPU, each step otherwise maps its scratch memory afresh, and page faults dominate it.

    It takes a single heap, set before any thread has its own. An accelerator's host gains nothing.
    """
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if platform.libc_ver()[0] == "glibc" and not has_accelerator:
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1):
            mallopt(option, value)
