"""Merges several replicas' metrics into one document."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families


@dataclass(frozen=True)
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def merge(scrapes: Mapping[str, str]) -> bytes:
    """Merges scrapes by replica name, and gives each sample that name as the label `replica`."""
    families: dict[str, Metric] = {}
    for replica, text in scrapes.items():
        for family in text_string_to_metric_families(text):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += (s._replace(labels={**s.labels, "replica": replica}) for s in family.samples)
    return generate_latest(_Collected(families.values()))
