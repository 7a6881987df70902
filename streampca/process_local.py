"""Objects that have one instance in each process, such as the caches of a cluster's workers."""

import threading
import uuid
import weakref

_instances: weakref.WeakValueDictionary[str, ProcessLocal] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def _get_or_create(cls: type[ProcessLocal], name: str, arguments: tuple[object, ...]) -> object:
    with _lock:
        if (instance := _instances.get(name)) is None:
            instance = _instances[name] = cls(*arguments)
            instance._name = name
        return instance


class ProcessLocal:
    """Pickles without its state, and unpickles as the process's live instance of the same object.

    If the process has none, the subclass's constructor creates it from `arguments`.
    """

    def __init__(self, *arguments: object) -> None:
        self._name, self._arguments = uuid.uuid4().hex, arguments

    def __reduce__(self) -> tuple[object, ...]:
        with _lock:
            _instances[self._name] = self
        return _get_or_create, (type(self), self._name, self._arguments)
