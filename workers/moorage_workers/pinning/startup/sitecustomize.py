"""This folder is first on a job's PYTHONPATH, so that any Python that it starts is pinned too."""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

_HERE = os.path.dirname(__file__)
_NAME = "moorage_workers.pinning.imports"

if _NAME not in sys.modules:  # This Python may not have Moorage.
    _module = sys.modules[_NAME] = type(sys)(_NAME)
    SourceFileLoader(_NAME, os.path.join(os.path.dirname(_HERE), "imports.py")).exec_module(_module)

sys.path[:] = [_entry for _entry in sys.path if _entry != _HERE]
_hidden = PathFinder.find_spec("sitecustomize")
if _hidden and _hidden.loader:
    from importlib.util import module_from_spec

    sys.modules["sitecustomize"] = module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
