"""Print the command reference, docs/commands.md, from each command's --help."""

import click

from h5pack.cli import h5pack

print("# Commands\n\nThis page is made from `--help` by `make reference`.")
root = click.Context(h5pack, info_name="h5pack", terminal_width=100, **h5pack.context_settings)
for name, command in h5pack.commands.items():
    context = click.Context(command, root, name, help_option_names=[])
    print(f"\n## {context.command_path}\n\n```text\n{context.get_help()}\n```")
