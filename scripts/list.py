import itertools
import textwrap

from noisyrl.scripts.cli import run_command


def command() -> None:
    """Show the algorithms and presets that `noisyrl train` accepts.

    Example: `noisyrl list`
    """
    from noisyrl.framework import registry
    from noisyrl.framework.config.presets import list_presets

    by_environment = itertools.groupby(list_presets(), key=lambda name: name.partition("/")[0])
    sections = {"Algorithms": [registry.list_names("algorithm")], "Presets": [[*names] for _, names in by_environment]}
    for title, groups in sections.items():
        print(f"{title}:")
        for names in groups:
            print(textwrap.fill("  ".join(names), width=80, initial_indent="  ", subsequent_indent="    "))


if __name__ == "__main__":
    run_command("list")
