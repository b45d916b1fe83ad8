"""Checks where a server is. The routes that replace its weights answer anyone who can reach them."""

import logging
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from nudgeflow.config.model import EngineSettings
from nudgeflow.system.errors import InputError

log = logging.getLogger(__name__)


def check_private(url: str, settings: EngineSettings) -> None:
    host, networks = urlsplit(url).hostname, settings.private_networks
    try:
        addresses = {ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except socket.gaierror as error:  # only a proxy may know the name
        if networks:
            raise InputError(f"compute.engine.url names {host}, which has no address here. Correct it.") from error
        return
    for address in addresses:
        if networks and not address.is_loopback and not any(address in network for network in networks):
            raise InputError(
                f"compute.engine.url leads to {address}, which is in none of compute.engine.private_networks. "
                "Anyone who reaches that server can replace its weights. Move it, or list its network."
            )
        if not networks and address.is_global:
            log.warning(
                "vLLM at %s has a public address, and anyone who reaches it can replace its weights. "
                "If the network is closed, list it in compute.engine.private_networks.",
                address,
            )
