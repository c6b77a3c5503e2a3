"""Redacts an export: each name of a host, user or job, address and path gets the same placeholder everywhere."""

import ipaddress
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from .snapshot import Export

# Fields that hold only Stallwatch's or PyTorch's own words. A host that is called "all" must not change them.
_FIXED = frozenset(
    (
        "format", "id", "status", "kind", "cause", "owner", "severity", "action", "role", "state", "inside", "stage",
        "group", "lane", "key", "channel", "dtype", "pci_bus_id", "port", "link_layer", "type", "torch_version",
        "reached", "advanced_at", "elements", "calls", "last_step", "transfers", "values", "settings", "memory",
        "opened_at", "resolved_at", "written_by", "action_state", "signature", "self_test", "operation", "sent",
        "received",
    )
)  # fmt: skip
_KEYED_BY_TEXT = ("samples",)
_PART = r"[^\s/:'\"()\[\],;<>]+"
_PATH = re.compile(
    r"(?<=')~?/[^'\n]+(?=')|(?<=\")~?/[^\"\n]+(?=\")"  # quoted
    rf"|(?<![\w/<])~?/(?!dev/|proc/|sys/)(?:{_PART}(?: {_PART})?/)+(?:{_PART})?"
    rf"|(?<![\w/.-])(?:[\w.-]+/)+[\w.-]+\.[A-Za-z]\w{{0,7}}\b|(?<![\w/.-])(?:[\w.-]+/){{2,}}[\w.-]*"  # relative
)
_SOURCE_FILE = re.compile(r"[^/]+\.(?:py|cc|cpp|cu|h)$")
_PLACE = re.compile(r"\b[a-z][a-z0-9+.-]{1,15}://[^\s'\")\]]+|\b[A-Z]:\\[^\s'\")\]]+|[\w.+-]{1,64}@[\w-]+\.[\w.-]+")
_DOMAIN = re.compile(r"(?<![\w.-])(?:[\w-]+\.)+(?:com|net|org|edu|gov|io|ai|cloud|local|internal|lan)(?![\w-]|\.\w)")
_LIBRARY = re.compile(r"(?:site-packages|dist-packages|third_party|gloo|torch/csrc)/")
_HOME = re.compile(r"/(?:home|users?)/([\w.-]+)", re.IGNORECASE)
_ADDRESS = re.compile(
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)|(?<![\w:])[0-9a-fA-F]{0,4}(?::[0-9a-fA-F]{0,4}){2,7}(?![\w:.])"
)


def redacted(export: Export) -> Export:
    """Return the export without the names, addresses and paths in it. It still replays to the same verdict."""
    # The record of actions names people, and no verdict rests on it.
    document = msgspec.to_builtins(
        replace(export, is_redacted=True, incident=replace(export.incident, remediation=[], timeline=[])),
        builtin_types=(bytes,),
    )
    redactor = _Redactor(
        [*_names(export), *(("user", name) for text in _texts(document) for name in _HOME.findall(text))]
    )
    return msgspec.convert(redactor.walk(document), Export, builtin_types=(bytes,))


def _names(export: Export) -> Iterator[tuple[str, str | None]]:
    """Yield the kind and the value of each name that the export's fields give."""
    snapshot, incident = export.snapshot, export.incident
    yield from (("node", name) for name in (*incident.nodes, *(node.name for node in snapshot.nodes)))
    yield from (("job", incident.job), ("job", incident.name))
    yield from incident.labels.items()
    for job in filter(None, [snapshot.subject, *snapshot.other_jobs]):
        yield "job", job.name
        if job.hindsight:
            logs = job.hindsight.logs
            places = (logs.stop and logs.stop.line, logs.silent_peer, *logs.kernel_lines)
            yield from (("node", place.host) for place in places if place)
        yield from (("node", node) for alike in job.alike for node in alike.nodes)
        for identity in [*(rank.report.identity for rank in job.ranks), *(item.report.identity for item in job.alike)]:
            yield from (("node", identity.node), ("node", identity.rendezvous), ("job", identity.name))
            yield from identity.labels.items()
            if identity.seat:
                yield from (("node", identity.seat.host), ("namespace", identity.seat.namespace))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


class _Redactor:
    """Replaces names and patterns in a document, and remembers the placeholder of each."""

    def __init__(self, names: list[tuple[str, str | None]]) -> None:
        self._placeholders: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._names: dict[str, str] = {}
        for kind, name in names:
            if name and name not in self._names:
                self._names[name] = self._placeholder(kind, name)
        for name, placeholder in list(self._placeholders["node"].items()):
            if not name[0].isdigit():
                self._names.setdefault(name.partition(".")[0], placeholder)
        # A short number is more often a rank or a count than a job's name. It is replaced only as a whole value.
        words = [name for name in self._names if name and not (name.isdigit() and len(name) < 5)]
        either = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(
            rf"(?<![A-Za-z0-9])({either})(?:(?:\.[a-z][\w-]*){{2,}})?(?![A-Za-z0-9])", re.IGNORECASE
        )
        self._in_lower_case = {name.casefold(): placeholder for name, placeholder in self._names.items()}
        self._done: dict[str, str] = {}

    def walk(self, value: Any, field: str = "") -> Any:
        """Return a redacted copy of `value`, which is the content of `field`."""
        if field in _FIXED:
            return value
        if isinstance(value, dict):
            if field == "labels":
                return {name: self._text(item) for name, item in value.items()}
            is_operation = "lane" in value
            return {
                self._text(key) if field in _KEYED_BY_TEXT else key: (
                    item if is_operation and key == "name" else self.walk(item, key)
                )
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.walk(item, field) for item in value]
        return self._text(value) if isinstance(value, str) else value

    def _text(self, text: str) -> str:
        if text not in self._done:
            new = _PLACE.sub(lambda found: self._placeholder("place", found[0]), text)
            new = self._pattern.sub(self._name, _PATH.sub(self._path, new))
            new = _DOMAIN.sub(lambda found: self._placeholder("place", found[0]), new)
            self._done[text] = self._names.get(text) or _ADDRESS.sub(self._address, new)[: max(len(text), 2000)]
        return self._done[text]

    def _name(self, found: re.Match[str]) -> str:
        return self._names.get(found[1]) or self._in_lower_case.get(found[1].casefold(), "name")

    def _path(self, found: re.Match[str]) -> str:
        """Return a path's placeholder. A source file's name and a library's folders stay, to show whose error it is."""
        kept = _LIBRARY.search(found[0]) or _SOURCE_FILE.search(found[0])
        if kept is None:
            return self._placeholder("path", found[0])
        return f"{self._placeholder('path', found[0][: kept.start()])}/{found[0][kept.start() :]}"

    def _address(self, found: re.Match[str]) -> str:
        try:
            ipaddress.ip_address(found[0])
        except ValueError:
            return found[0]
        return self._placeholder("address", found[0])

    def _placeholder(self, kind: str, name: str) -> str:
        known = self._placeholders[kind]
        return known.setdefault(name, f"{kind}{len(known) + 1}x")
