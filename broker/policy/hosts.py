"""Host names and addresses as `connect` rules see them."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address

_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_RANGE = re.compile(r"host/(\d+\.[\d.]*|[0-9a-f]+:[0-9a-f:]*)\*")
_NAT64 = ip_network("64:ff9b::/96")
# Clouds serve a machine's own credentials on these, beside the link-local ranges.
_METADATA = {ip_address(text) for text in ("fd00:ec2::254", "100.100.100.200", "168.63.129.16")}


def as_address(host: str) -> Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def canonical(host: str) -> str:
    """The one spelling of a host, so that no other slips past a deny. Raises ValueError."""
    if address := as_address(host.removeprefix("[").removesuffix("]")):
        return str(address)
    name = host.encode("idna").decode().lower().removesuffix(".")
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise ValueError(f"{host[:100]!r} is not a host name")
    return name


def is_private(address: Address) -> bool:
    address = _carried(address)
    is_site_local = isinstance(address, IPv6Address) and address.is_site_local
    return not address.is_global or address.is_multicast or address.is_reserved or is_site_local or is_metadata(address)


def is_metadata(address: Address) -> bool:
    address = _carried(address)
    return address.is_link_local or address in _METADATA


def names(pattern: str, object: str) -> bool:
    """Whether a pattern that matches a private host is about it in particular: the host itself, or its range."""
    return "*" not in pattern or bool(_RANGE.fullmatch(pattern) and as_address(object.removeprefix("host/")))


def _carried(address: Address) -> Address:
    """The IPv4 address that a gateway would pass this on to."""
    if isinstance(address, IPv4Address):
        return address
    return IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else address.sixtofour or address
