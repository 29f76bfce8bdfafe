"""Routes, links and device events from the kernel. Read-only."""

import errno
import ipaddress
import os
from typing import Any

_ARPHRD_INFINIBAND = 32


def why_no_route(host: str) -> str | None:
    """Why the kernel has no route to `host`.

    None if there is a route, or if `host` is a name, which only a connection can try.
    """
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    from pyroute2.iproute import IPRoute
    from pyroute2.netlink.exceptions import NetlinkError

    with IPRoute() as routes:
        try:
            routes.route("get", dst=str(address))
            return None
        except NetlinkError as error:
            links = [f"{link.get('ifname')} is {link.get('state')}" for link in routes.get_links()]
            why = "" if error.code == errno.ENETUNREACH else f"{os.strerror(error.code)}; "
            return f"there is no route to {host} ({why}{', '.join(links[:8])})"


def infiniband_links() -> str:
    """One line with the state of each InfiniBand link, for a message."""
    from pyroute2.iproute import IPRoute

    with IPRoute() as routes:
        links = [link for link in routes.get_links() if link["ifi_type"] == _ARPHRD_INFINIBAND]
    states = [f"{link.get('ifname')} is {link.get('IFLA_OPERSTATE')}" for link in links]
    return f"InfiniBand links: {', '.join(states[:8]) or 'none'}"


class Uevents:
    """Tells when a PCI device or a module comes or goes."""

    def __init__(self) -> None:
        from pyroute2.netlink.uevent import UeventSocket

        self._socket: Any = UeventSocket()
        self._socket.bind()

    def next(self) -> bool:
        """Blocks for the next events. Returns whether they may concern a GPU or its driver."""
        try:
            return any(event.get("SUBSYSTEM") in ("pci", "module") for event in self._socket.get())
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            return True  # Events were lost, and any of them may have mattered.
