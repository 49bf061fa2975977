import inspect

from comap_jax.settable import fixing


def made(kind, *arguments, **values):
    """A section or a part with these settings, and with other values for some of its constants."""
    settings = {name: values.pop(name) for name in inspect.signature(kind).parameters if name in values}
    return fixing(kind(*arguments, **settings), **values)
