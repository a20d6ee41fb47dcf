"""The man page and the shell completion, both made from the command line's parser."""

import argparse
import time
from collections.abc import Iterator

_INTRODUCTION = """\
.SH NAME
wagid \\- a Kubernetes node for WebAssembly
.SH SYNOPSIS
.B wagid
.I COMMAND
.RI [ OPTION ]...
.SH DESCRIPTION
wagid makes a Linux host a Kubernetes node whose pods are WAGI and WASI modules.
It needs no container runtime.
Start it with
.BR "systemctl enable \\-\\-now wagid" .
Until it joins a cluster, it runs static pods only.
.PP
.B wagid \\-\\-version
prints the version, and each command takes
.BR \\-\\-help .
"""
_SIGNALS = {
    "SIGTERM, SIGINT": "Drain the node, then exit. This is systemctl stop.",
    "SIGUSR2": "Exit and leave every pod to the next daemon. This is systemctl restart.",
    "SIGHUP": "Read the configuration again. This is systemctl reload.",
}
_FILES = {
    "/etc/wagid/config.yaml": "Settings. Each key is an option of wagid run, in camelCase.",
    "/etc/wagid/manifests/": "Static pods.",
    "/etc/wagid/hooks/": "Drop-in Python hooks.",
    "/etc/wagid/devices/": "Device Configurations.",
    "/etc/wagid/nodes/NAME/": "The same four, for the service wagid@NAME.",
    "/var/lib/wagid/": "Credentials, checkpoints, images and volumes.",
    "/usr/share/doc/wagid/": "The manual and examples.",
}

_COMPLETION = """\
# bash completion for wagid. Where it offers nothing, the shell offers file names.
_wagid() {
    local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} words=
    if [[ $word == = ]]; then
        word=
    elif [[ $previous == = ]]; then
        previous=${COMP_WORDS[COMP_CWORD - 2]}
    fi
    if ((COMP_CWORD == 1)); then
        words="@COMMANDS@"
    elif [[ $word == -* ]]; then
        case ${COMP_WORDS[1]} in
@FLAGS@
        esac
    else
        case "${COMP_WORDS[1]} $previous" in
@CHOICES@
        esac
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}
complete -o default -F _wagid wagid
"""


def commands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    (chooser,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return dict(chooser.choices)


def _shown(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return [action for action in parser._actions if action.help != argparse.SUPPRESS]


def man_page(parser: argparse.ArgumentParser, version: str, timestamp: int) -> str:
    date = time.strftime("%Y-%m-%d", time.gmtime(timestamp))
    lines = [f'.TH WAGID 1 {date} "wagid {version}"', ".ad l", ".nh", _INTRODUCTION.rstrip(), ".SH COMMANDS"]
    described: set[tuple[str, str]] = set()
    for name, command in commands(parser).items():
        items = dict(_items(command))
        lines += [f".SS wagid {name}", _roff(command.description or "")]
        if name == "run":
            described = set(items.items())
        elif described and described <= set(items.items()):
            lines.append("It takes every option of wagid run, and:")
            items = {term: text for term, text in items.items() if (term, text) not in described}
        lines += _list(items)
        if command.epilog:
            lines += [".PP", _roff(command.epilog)]
    lines += [".SH SIGNALS", *_list(_SIGNALS), ".SH FILES", *_list(_FILES)]
    return "\n".join([*lines, ".SH SEE ALSO", ".BR journalctl (1),", ".BR systemctl (1)", ""])


def _items(command: argparse.ArgumentParser) -> Iterator[tuple[str, str]]:
    for action in _shown(command):
        if action.dest == "help":
            continue
        value = "|".join(map(str, action.choices)) if action.choices else str(action.metavar or action.dest)
        if action.nargs in ("?", "*"):
            value = f"[{value}]"
        term = f"{', '.join(action.option_strings)} {'' if action.nargs == 0 else value}".strip()
        yield term, (action.help or "") % vars(action)


def _list(items: dict[str, str]) -> Iterator[str]:
    for term, text in items.items():
        yield from (".TP", f"\\fB{_roff(term)}\\fR", _roff(text))


def _roff(text: str) -> str:
    plain = " ".join(text.split()).replace("\\", "\\e").replace("-", "\\-").replace("`", "")
    return "\\&" + plain.replace("'", "\\(aq").replace("~", "\\(ti")


def bash_completion(parser: argparse.ArgumentParser) -> str:
    flags, choices = [], []
    for name, command in commands(parser).items():
        options = [action for action in _shown(command) if action.option_strings]
        long = [flag for action in options for flag in action.option_strings if flag.startswith("--")]
        flags.append(f'        {name}) words="{" ".join(long)}" ;;')
        for action in options:
            if action.choices:
                patterns = " | ".join(f'"{name} {flag}"' for flag in action.option_strings)
                choices.append(f'        {patterns}) words="{" ".join(map(str, action.choices))}" ;;')
    return (
        _COMPLETION.replace("@COMMANDS@", " ".join([*commands(parser), "--help", "--version"]))
        .replace("@FLAGS@", "\n".join(flags))
        .replace("@CHOICES@", "\n".join(choices))
    )
