"""Hosts in network namespaces of their own, on a bridge that is in yet another. Needs root."""

import contextlib
import ctypes
import os
import subprocess

_NOBODYS = "02:00:00:00:00:ff"


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Network:
    def __init__(self, *hosts):
        self.addresses = {host: f"10.77.0.{number}" for number, host in enumerate(hosts, 1)}
        self._made = []

    def _name(self, host):
        return f"moorage-{os.getpid()}-{host}"

    def __enter__(self):
        try:
            bridge = self._add("bridge")
            _ip("-n", bridge, "link", "add", "switch", "up", "type", "bridge")
            for host, address in self.addresses.items():
                name, port = self._add(host), f"to-{host}"
                pair = "type", "veth", "peer", "name", "eth0", "netns", name
                _ip("-n", bridge, "link", "add", port, "master", "switch", "up", *pair)
                _ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
                for link in ("eth0", "lo"):
                    _ip("-n", name, "link", "set", link, "up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def _add(self, host):
        _ip("netns", "add", name := self._name(host))
        self._made.append(name)
        return name

    def __exit__(self, *_):
        while self._made:
            _ip("netns", "delete", self._made.pop())

    def on(self, host):
        """What goes before a command, to run it there."""
        return ["ip", "netns", "exec", self._name(host)]

    @contextlib.contextmanager
    def entered(self, host):
        """The calling thread's new sockets are that host's."""
        with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{self._name(host)}") as its:
            _join(its)
            try:
                yield
            finally:
                _join(own)

    def limit(self, host, rate=None):
        """How fast packets reach it, such as `8mbit`. Without a rate, as fast as they can."""
        how = ["tbf", "rate", rate, "burst", "256kb", "latency", "50ms"] if rate else ["pfifo"]
        port = "dev", f"to-{host}", "root"
        subprocess.run(
            ["tc", "-n", self._name("bridge"), "qdisc", "replace", *port, *how], check=True
        )

    def _pairs(self, host, others):
        for other in others or self.addresses.keys() - {host}:
            yield self._name(host), self.addresses[other]
            yield self._name(other), self.addresses[host]

    def cut(self, host, *others):
        """From those, or from all. Packets vanish, with no error for the sender."""
        for name, to in self._pairs(host, others):
            _ip("-n", name, "neighbour", "replace", to, "lladdr", _NOBODYS, "dev", "eth0")

    def mend(self, host, *others):
        for name, to in self._pairs(host, others):
            _ip("-n", name, "neighbour", "delete", to, "dev", "eth0")
