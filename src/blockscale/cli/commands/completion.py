"""blockscale completion"""

import click
from click.shell_completion import CompletionItem, ShellComplete, get_completion_class

from blockscale.cli.commands import COMPLETION_VARIABLE


def _completer(group: click.Command, shell: str) -> ShellComplete:
    kind = get_completion_class(shell)
    if kind is None:
        raise click.UsageError(f"{COMPLETION_VARIABLE} names no shell that is known; unset it")
    return kind(group, {}, "blockscale", COMPLETION_VARIABLE)


def answer(group: click.Command, instruction: str) -> None:
    """What the script asks for on each Tab. Most arguments are paths, so those are the last resort."""
    shell, _, request = instruction.partition("_")
    completer = _completer(group, shell)
    if request != "complete":
        click.echo(completer.source())
        return
    words, incomplete = completer.get_completion_args()
    items = completer.get_completions(words, incomplete)
    if not items and words and not incomplete.startswith("-"):
        items = [CompletionItem(incomplete, type="file")]
    click.echo("\n".join(map(completer.format_completion, items)))


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def command(shell: str) -> None:
    """Print the script that makes Tab complete commands, flags, presets and paths.

    \b
    bash:  eval "$(blockscale completion bash)"    in ~/.bashrc
    zsh:   eval "$(blockscale completion zsh)"     in ~/.zshrc, after compinit
    fish:  blockscale completion fish | source     in ~/.config/fish/config.fish
    """
    click.echo(_completer(click.get_current_context().find_root().command, shell).source())
