"""Whether the plugin that runs could still give a pod a GPU that is to be hidden."""

from nodeagent.allocators import offers
from nodeagent.allocators.hiding import cover, rules
from nodeagent.allocators.hiding.rules import Hidden
from nodeagent.config.schema import Kubelet as KubeletSettings
from nodeagent.health.ruling import Ruling
from nodeagent.kube.kubeconfig import Unreachable
from nodeagent.kube.kubelet import Kubelet
from nodeagent.kube.plugins import Plugin
from nodeagent.model.errors import Failure
from nodeagent.nvidia.host import Host

_NVML_SECONDS = 10


def may_withdraw_by_itself(host: Host, plugin: Plugin, ruling: Ruling) -> bool:
    """Whether the plugin needs no restart, provided that it has withdrawn the GPUs for their Xids.

    The DRA driver withdraws nothing, and a lost GPU fails each of the device plugin's allocations.
    """
    survey = host.nvml.last
    return not (plugin.driver or ruling.has_lost_gpu or (survey and survey.lost))


def _has_withdrawn(host: Host, running: Kubelet, hidden: Hidden) -> bool:
    """Whether the device plugin offers every visible GPU, and nothing else."""
    try:
        survey = host.nvml.survey_with(set(), _NVML_SECONDS)
        listed = running.allocatable()
    except Failure:
        return False
    offers_the_rest = all(gpu.devices <= listed for gpu in rules.visible(survey, hidden.gpus))
    return offers_the_rest and not rules.forbidden(listed, survey, hidden)


def _lists_hidden_device(
    host: Host, running: Kubelet, plugin: Plugin, hidden: Hidden, settings: KubeletSettings
) -> bool:
    """Whether kubelet or the ResourceSlice has a hidden device. False while neither can tell."""
    try:
        listed = offers.published(host, running, plugin, settings) if plugin.driver else running.allocatable()
        if not listed:
            return False
        return bool(rules.forbidden(listed, host.nvml.survey_with(listed, _NVML_SECONDS), hidden))
    except (Failure, Unreachable):
        return False


def exposes(
    host: Host, running: Kubelet, plugin: Plugin, hidden: Hidden, ruling: Ruling, settings: KubeletSettings
) -> bool:
    """Whether the plugin must stop, so that it starts again without the hidden GPUs."""
    covered = cover.covered_for(running, plugin)
    if covered is None or covered >= hidden.minors:
        return _lists_hidden_device(host, running, plugin, hidden, settings)
    return not (may_withdraw_by_itself(host, plugin, ruling) and _has_withdrawn(host, running, hidden))
