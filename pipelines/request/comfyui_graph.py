"""Parses the graph that ComfyUI stores in an image as `prompt`, which is also its API format."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_LONGEST_KIND = 100  # warnings quote it


@dataclass(eq=False)
class Node:
    """A node. Each of its inputs is either a constant or a link."""

    kind: str  # ComfyUI's `class_type`
    constants: dict[str, Any] = field(default_factory=dict)
    links: dict[str, "Link"] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        """Say whether it has an input of this name."""
        return name in self.constants or name in self.links

    def source(self, name: str) -> "Node | None":
        """Return the node that an input is linked to."""
        return self.links[name].node if name in self.links else None


class Link(NamedTuple):
    """Where an input comes from."""

    node: Node
    output: Any  # the index of one of that node's outputs


def parse_graph(text: str) -> list[Node]:
    """Return a graph's nodes, or an empty list for any other text."""
    try:
        graph = json.loads(text)
    except (ValueError, RecursionError):
        return []
    if isinstance(graph, dict) and isinstance(graph.get("prompt"), dict):
        graph = graph["prompt"]  # the body of a request to ComfyUI
    if not isinstance(graph, dict):
        return []
    nodes = {
        key: Node(given["class_type"][:_LONGEST_KIND])
        for key, given in graph.items()
        if _is_node(given)
    }
    for key, node in nodes.items():
        for name, value in graph[key]["inputs"].items():
            match value:
                case [str() | int() as source, output] if str(source) in nodes:
                    node.links[name] = Link(nodes[str(source)], output)
                case list() | dict():  # no standard node takes one, and it may be deeply nested
                    node.constants[name] = []
                case _:
                    node.constants[name] = value
    return list(nodes.values())


def _is_node(given: Any) -> bool:
    match given:
        case {"class_type": str(), "inputs": dict()}:
            return True
    return False


def upstream(outputs: Collection[Node]) -> list[Node]:
    """Return these nodes and all that they depend on, the nearest first."""
    found = list(outputs)
    seen = set(outputs)
    for node in found:  # it grows meanwhile
        for source, _ in node.links.values():
            if source not in seen:
                seen.add(source)
                found.append(source)
    return found


def chain(link: Link | None, name: str) -> Iterator[Node]:
    """Yield a link's node, then the one at that node's input `name`, and so on.

    A node that passes on two conditionings is left by the input that matches the link's output.
    """
    seen = set()
    while link and link.node not in seen:
        node = link.node
        seen.add(node)
        yield node
        if name == "conditioning" and {"positive", "negative"} <= node.links.keys():
            link = node.links["negative" if link.output == 1 else "positive"]
        else:
            link = node.links.get(name)
