"""Runs first in every process that a test starts, and spares it a third of TensorFlow's import.

That much goes into searching the frameworks' own objects for garbage, then and again at exit.
"""

import gc
import sys
import traceback

_FRAMEWORKS = "jax", "keras", "tensorflow", "torch"


def _freeze_while_importing(phase, _):
    for frame, _ in traceback.walk_stack(sys._getframe()) if phase == "stop" else ():
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in _FRAMEWORKS:
            gc.freeze()


gc.set_threshold(50_000)
gc.callbacks.append(_freeze_while_importing)
