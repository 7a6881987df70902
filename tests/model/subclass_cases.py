"""Subclasses and user attributes, whose pickles under each release are stored in tests/models.

`python tests/model/subclass_cases.py VERSION` writes tests/models/pickles-subclasses-VERSION.gz
with the streampca that is on PYTHONPATH. Put the repository after it, for `tests`.
"""

import gzip
import pickle
import sys
import threading

import streampca
from tests.model.pickle_cases import MODEL_DIRECTORY, X


class LockAttribute:
    """Removes `lock`, which cannot be pickled, from `vars(self)`."""

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}


class VarsHooks(LockAttribute):
    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


class SuperHooks:
    def __getstate__(self):
        state = dict(super().__getstate__())
        del state["lock"]
        return state

    def __setstate__(self, state):
        getattr(super(), "__setstate__", vars(self).update)(state)  # 0.1.0 has none
        vars(self)["lock"] = threading.Lock()


class SetStateHook:
    def __setstate__(self, state):
        vars(self).update(state)


HOOKS = (LockAttribute, VarsHooks, SuperHooks, SetStateHook)
SUBCLASSES = {
    hooks.__name__ + base.__name__: (hooks, base)
    for hooks in HOOKS
    for base in (streampca.Accumulator, streampca.Model)
}
for _name, _bases in SUBCLASSES.items():
    globals()[_name] = type(_name, _bases, {"__module__": __name__})
CASES = ("Accumulator", "Model", *SUBCLASSES)


def get_attributes(case):
    """Return user attributes named like the other class's fields, or like keys of the format."""
    names = ["format", "version", "arrays", "options", "attributes"]
    if case.endswith("Model"):
        names += ["_form", "_offered", "_waiting", "_options"]
    else:
        names += ["history", "features", "projection", "components", "following", "tally"]
    return {name: f"user {name}" for name in names}


def create_object(case):
    """Return an instance of the class named `case`, with the first 40 samples of `X`."""
    if case.endswith("Model"):
        instance = streampca.fit(X[:40], 2, updatable=True)
    else:
        instance = streampca.Accumulator().update(X[:20]).update(X[20:40])
    vars(instance).update(get_attributes(case))
    if case in SUBCLASSES:
        object.__setattr__(instance, "__class__", globals()[case])
        if not isinstance(instance, SetStateHook):
            vars(instance)["lock"] = threading.Lock()
    return instance


if __name__ == "__main__":
    from tests.model import subclass_cases  # so that the pickles do not name `__main__`

    fixture = {case: pickle.dumps(subclass_cases.create_object(case), 4) for case in CASES}
    path = MODEL_DIRECTORY / f"pickles-subclasses-{sys.argv[1]}.gz"
    path.write_bytes(gzip.compress(pickle.dumps(fixture, 4), mtime=0))
