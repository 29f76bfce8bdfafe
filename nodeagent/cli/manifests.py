from argparse import Namespace

import yaml
from msgspec.structs import replace

from nodeagent.cli import render
from nodeagent.model import terminal
from nodeagent.operations import inputs, manifests
from nodeagent.system import files


def run(options: Namespace) -> int:
    config = inputs.configuration(options.config, files.ROOT)
    domains = config.dra_driver.compute_domains
    if options.compute_domains:
        dra_driver = replace(config.dra_driver, compute_domains=replace(domains, enabled=True))
        config = replace(config, dra_driver=dra_driver)
    elif not domains.enabled:
        terminal.say("compute domains are off, so their account is left out; --compute-domains adds it")
    objects = manifests.objects(config, options.api_version)
    text = yaml.safe_dump_all(objects, explicit_start=True, sort_keys=False, width=1000)
    render.report(options.output, {"apiVersion": "v1", "kind": "List", "items": objects}, [text.rstrip()])
    return 0
