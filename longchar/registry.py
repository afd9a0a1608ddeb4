"""A table of the kinds of one thing, such as front ends, to which a plug-in can add."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longchar.errors import UserError
from longchar.settings import unknown

PLUGIN_ADVICE = "If your own module defines it, give that as --plugin, or import it first"


class Registry[T](dict[str, type[T]]):
    """Subclasses of `contract` by name. One that lacks a method is refused as it is added."""

    def __init__(self, what: str, contract: Any, kinds: Mapping[str, type[T]]) -> None:
        super().__init__()
        self._what, self._contract = what, contract
        for name, kind in kinds.items():
            self[name] = kind

    def __setitem__(self, name: str, kind: type[T]) -> None:
        if not (isinstance(kind, type) and issubclass(kind, self._contract)):
            base = self._contract.__name__
            raise UserError(f"the {self._what} {name!r} must be a subclass of longchar.{base}")
        for method in dir(kind):
            if getattr(getattr(kind, method, None), "__isabstractmethod__", False):
                raise UserError(f"the {self._what} {name!r} must define {kind.__name__}.{method}")
        super().__setitem__(name, kind)

    def __missing__(self, name: str) -> type[T]:
        raise UserError(f"{str(unknown(self._what, name, self)).rstrip('?')}. {PLUGIN_ADVICE}")


def import_plugin(name: str) -> None:
    """A Python file or a module that the user has named. No saved model leads here."""
    try:
        if not name.endswith(".py"):
            importlib.import_module(name)
            return
        if not Path(name).is_file():
            raise UserError("there is no such file")
        spec: Any = importlib.util.spec_from_file_location(f"plugin_{Path(name).stem}", name)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:  # It is the user's code, and can raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).name == Path(name).name]
        place = f"{name}, line {own[-1].lineno}" if own else name
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"the plug-in {place}: {kind}{error}") from None
