"""NeXus: the array that a file names as its signal is the default one."""

from dataclasses import replace
from functools import partial

from streampca.readers.catalog import Variable, raise_input_error
from streampca.readers.container import Container
from streampca.readers.conventions.plain import UnusableReasons, Variables, join_path


def _find_signals(container: Container, variables: Variables) -> dict[str, str]:
    """Return the signal by group: the one that the group names, or one with signal=1."""
    signals = {}
    for name, variable in variables.items():
        group, _, member = name.rpartition("/")
        if not name or group not in container.nodes or name not in container.nodes:
            continue
        group_attrs = container.nodes[group].attrs
        if "signal" in group_attrs:
            is_signal = str(group_attrs["signal"]) == member
        else:
            # The same array, attribute included, is often linked from its detector too.
            is_signal = (
                str(group_attrs.get("NX_class")) == "NXdata"
                and str(container.nodes[name].attrs.get("signal")) == "1"
                and len(variable.shape) > 1
            )
        if is_signal:
            signals[group] = name
    return signals


def _find_default_group(container: Container) -> str:
    """Return the group at the end of the chain of `default` attributes from the root."""
    group = ""
    while member := str(container.nodes[group].attrs.get("default", "")):
        if (subgroup := join_path(group, member)) == group or subgroup not in container.nodes:
            break
        group = subgroup
    return group


def apply_convention(container: Container, variables: Variables, unusable: UnusableReasons) -> None:
    # A signal that cannot be read stays the default, or another array would be chosen instead.
    for group, node in container.nodes.items():
        name = join_path(group, str(node.attrs.get("signal")))
        if "signal" in node.attrs and name in unusable:
            message = f"{container.format_source_name(name)} {unusable[name]}."
            raise_error = partial(raise_input_error, message)
            variables[name] = Variable((), None, raise_error, default=True, internal=True)
    if not (signals := _find_signals(container, variables)):
        return
    prefix = f"{_find_default_group(container)}/"
    matrices = [name for name in signals.values() if len(variables[name].shape) > 1]
    preferred = [name for name in matrices if name.startswith(prefix)]
    for name in signals.values():
        variables[name] = replace(variables[name], default=name in preferred or not preferred)
