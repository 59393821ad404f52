"""A `--help` that groups a command's options and ends with an example."""

from typing import Any

import click


class Command(click.Command):
    def __init__(
        self, *args: Any, example: str, headings: dict[str, str] | None = None, **kwargs: Any
    ) -> None:
        """`headings` gives, for the option that begins a group, the group's title."""
        super().__init__(*args, **kwargs)
        self.example, self.headings = example, headings or {}

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        title = "Options"
        for option in self.get_params(context):
            title = self.headings.get(str(option.name), title)
            if isinstance(option, click.Option) and (record := option.get_help_record(context)):
                groups.setdefault("Options" if option.name == "help" else title, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def format_epilog(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            formatter.write(f"  growkit {self.name} {self.example}\n")
