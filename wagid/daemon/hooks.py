"""Wires up plugins, and the runtimes that they offer."""

from wagid.daemon.context import Context
from wagid.hooks.registry import Hooks


async def start(context: Context) -> Hooks:
    hooks = Hooks(context.config)
    context.stack.callback(hooks.close)
    await hooks.load()
    context.keep_running("following the hooks directory", hooks.follow)
    context.keep_running("telling hooks of events", hooks.deliver_events)
    return hooks
