"""Python imports this at start-up, because `hf_fastdecode.run` has put its folder on PYTHONPATH.

It patches every model once the process has imported transformers' `generate()`. Other processes pay nothing.
"""

import importlib.machinery
import importlib.util
import os
import sys
import threading
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_TRIGGER = "transformers.generation.utils"


class _PatchAfterImport(threading.local):
    """A finder that waits for the outermost import of either package to end, so that neither is half loaded."""

    depth = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] not in ("transformers", "hf_fastdecode"):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None and name == "hf_fastdecode":  # the runner came from a checkout, or from another environment
            spec = importlib.machinery.PathFinder.find_spec(name, [os.path.normpath(os.path.join(_HERE, "../../.."))])
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module
            vars(spec.loader)["exec_module"] = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Any, module: Any) -> None:
        del vars(execute.__self__)["exec_module"]
        self.depth += 1
        try:
            execute(module)
            if self.depth == 1 and hasattr(sys.modules.get(_TRIGGER), "GenerationMixin") and _once.acquire(False):
                self._patch()
        finally:
            self.depth -= 1

    def _patch(self) -> None:
        try:
            importlib.import_module("hf_fastdecode").patch()
        except Exception as error:
            print(f"hf_fastdecode: no model is patched in {sys.executable}: {error!r}", file=sys.stderr)
        sys.meta_path.remove(self)


def _run_the_hidden_one() -> None:
    """This file hides any `sitecustomize` of the system's or the user's."""
    paths = [each for each in sys.path if os.path.abspath(each) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec(__name__, paths)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


_once = threading.Lock()
sys.meta_path.insert(0, _PatchAfterImport())
_run_the_hidden_one()
