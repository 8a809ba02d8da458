"""`blockhaul operator`."""

import logging
import re
from argparse import Namespace

from blockhaul.api import UsageError
from blockhaul.cli.statuses import DONE
from blockhaul.cli.until_stopped import run_until_stopped
from blockhaul.runtime.addresses import parse_host_and_port
from blockhaul.runtime.extras import needing
from blockhaul.runtime.logs import logging_to_stderr

with needing("kubernetes"):
    from blockhaul.kubernetes.operator.enrolment import read_enrolment
    from blockhaul.kubernetes.operator.service import serve
    from blockhaul.kubernetes.operator.settings import Settings


@logging_to_stderr()
def operator(arguments: Namespace) -> int:
    settings = Settings(
        mover_image=arguments.mover_image,
        namespace=arguments.namespace,
        cluster_name=arguments.cluster_name,
        movers_per_node=arguments.movers_per_node,
        max_movers=arguments.max_movers,
        mover_cpus=arguments.mover_cpus,
        mover_memory=arguments.mover_memory,
        mover_pull_policy=arguments.mover_pull_policy,
        mover_node_selector=dict(map(_label, arguments.mover_node_selector)),
        mover_tolerations=arguments.mover_toleration,
        mover_start_timeout=arguments.mover_start_timeout,
    )
    address = parse_host_and_port(arguments.listen, "--metrics-listen")
    hub = read_enrolment(arguments.spoke_config) if arguments.spoke_config else None
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)  # it wants the signals
    run_until_stopped(serve(settings, address, hub))
    return DONE


def _label(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([\w./-]+)=([\w.-]*)", text, re.ASCII)):
        raise UsageError(f"--mover-node-selector takes KEY=VALUE, unlike {text!r:.80}")
    return found[1], found[2]
