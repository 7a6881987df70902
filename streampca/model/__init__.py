"""The public `Model` and `Accumulator`, and their implementation.

- `state`: the fitted state, and values derived from it.
- `storage`: the model format, in Zarr stores and pickles. `migrations` opens earlier ones.
- `outputs`: the results of transform, reconstruct and export.
- `updating`: adding samples to a model.
- `evaluating`: running an evaluation for a model.
"""

import sys
from importlib.machinery import ModuleSpec


class _ReleasedModuleFinder:
    """Imports `migrations` on demand, when a pickle names a streampca module that was removed.

    It is the last finder, so it is consulted only for an import that would otherwise fail.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("streampca."):
            return None
        from streampca.model.migrations import find_released_module

        return find_released_module(name)


sys.meta_path.append(_ReleasedModuleFinder())
