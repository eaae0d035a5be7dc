"""Optional dependencies, which are installed as extras."""

from importlib import import_module

from noisyrl.errors import UsageError


def make_missing_extra_error(purpose: str, extra: str) -> UsageError:
    return UsageError(f"{purpose} needs the extra '{extra}'. Run: pip install 'noisyrl[{extra}]'")


def require_extra(purpose: str, extra: str, *modules: str) -> None:
    """Imports `modules`, or raises a UsageError that names `extra` and its `purpose`, such as "Exporting"."""
    try:
        for module in modules:
            import_module(module)
    except ImportError:
        raise make_missing_extra_error(purpose, extra) from None
