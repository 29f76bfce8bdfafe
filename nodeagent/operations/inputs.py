"""What the read-only commands plan from."""

from dataclasses import replace
from pathlib import Path

from nodeagent.azure import imds
from nodeagent.cli import render
from nodeagent.config.schema import Config
from nodeagent.engine.retry import retried
from nodeagent.model.facts import Facts, switched_on
from nodeagent.nvidia.hardware import asks_imds
from nodeagent.system import configfiles

_IMDS_SECONDS = 3


def configuration(main: Path | None, root: Path | None, from_cse: bool = False) -> Config:
    loaded = configfiles.load(main, root, from_cse)
    for path in loaded.hidden:
        render.say(f"warning: only root may read {path}, so its settings are left out")
    return loaded.config


def with_size(config: Config, facts: Facts) -> Facts:
    """Asks IMDS as the daemon would, but briefly, and stores nothing."""
    if facts.size_is_current or not asks_imds(config, facts):
        return facts
    instance = retried(lambda: imds.ask(config.imds.endpoint, seconds=2), _IMDS_SECONDS)
    return replace(
        facts,
        size=instance.size,
        size_is_current=True,
        tags=instance.tags,
        switched_on=switched_on(instance.tags),
    )
