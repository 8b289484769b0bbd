"""The models that a server offers, by their names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from umbel.runtime import Runtime
from umbel.server.replies import bad_request
from umbel.support.version import RELEASE_DATE, VERSION

DEFAULT_ALIAS = "jev-latest"
DEFAULT_MODEL_NAMES = ("jev-", "kev-latest")  # how the names begin that clients send unless told otherwise


class ServedModel(NamedTuple):
    """A runtime, with the name that responses give it."""

    name: str
    runtime: Runtime


@dataclass(frozen=True)
class Catalogue:
    """`default` answers a request unless that names one of `named`. A reload makes a new catalogue."""

    default: Runtime
    named: Mapping[str, Runtime] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for runtime in self.runtimes:
            # A model that could serve no request is refused now.
            _ = runtime.ranker if runtime.only_ranks else runtime.decider

    @property
    def runtimes(self) -> list[Runtime]:
        return [self.default, *self.named.values()]

    def find(self, name: str | None) -> ServedModel:
        if name is not None and name in self.named:
            return ServedModel(name, self.named[name])
        means_default = not name or name == self.default.name or name.startswith(DEFAULT_MODEL_NAMES)
        # Among several, a mistyped name must not get another model's answer.
        if self.named and not means_default:
            raise bad_request(f"unknown model; use {DEFAULT_ALIAS} or one of {', '.join(self.named)}")
        return ServedModel(self.default.name, self.default)

    def listing(self) -> dict[str, Any]:
        """The body of `/v1/models`."""
        default = self.default
        loaded = f"{default.name} in {default.precision}, on Umbel {VERSION}"
        described = {default.name: (loaded, default), DEFAULT_ALIAS: (f"An alias of {loaded}", default)}
        described |= {name: (f"The adapter {runtime.name}", runtime) for name, runtime in self.named.items()}
        entries = [
            {"name": name, "description": text, "release_date": RELEASE_DATE, "x_fingerprint": runtime.fingerprint}
            for name, (text, runtime) in described.items()
        ]
        return {"models": entries, "x_fingerprint": default.fingerprint}
