"""An option that is given twice."""

from collections import Counter

import click

from blockscale.cli.text import warn


class WarnsOfRepeats(click.Command):
    """click takes the last value in silence, where the user may expect a result for each."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if takes_one and count > 1 and not ctx.resilient_parsing:
                last = values[option.name or ""]
                warn(f"{option.opts[0]} is given {count} times; only the last, {last}, counts")
        return super().parse_args(ctx, args)
