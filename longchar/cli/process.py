"""Settings of the whole process, which a command may make and a library must not."""

import ctypes
import importlib.util
import logging
import platform

from longchar.cache import cache_folder, prune_cache
from longchar.cli.hosts import is_seen_by_all_hosts

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def start_process() -> None:
    import jax

    from longchar.cluster import require_joined

    require_joined()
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
    folder = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    if jax.process_count() > 1 and not is_seen_by_all_hosts(folder):
        # Only host 0 writes it. If it alone skipped compiling, the others would wait for it.
        log.info("Compiled programs are not kept, since not every host sees %s", folder)
        jax.config.update("jax_enable_compilation_cache", False)


def keep_freed_memory() -> None:
    """On a CPU, each step otherwise maps its scratch memory afresh, and page faults dominate it.

    It takes a single heap, set before any thread has its own. An accelerator's host gains nothing.
    """
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if platform.libc_ver()[0] == "glibc" and not has_accelerator:
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1):
            mallopt(option, value)
