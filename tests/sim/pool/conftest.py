from dataclasses import replace

import pytest

from ctaflow.sim import Case, Settings, capacity, load_model, load_system


@pytest.fixture(scope="session")
def pool_case():
    """Eight layers of a shipped model on H200s, which are quick to plan."""
    system = load_system("hgx-h200")

    def make(strategy="single", devices=1, tokens=2048, cached=0, model="llama-3.1-8b", **settings):
        workload = replace(load_model(model, scope="model"), tokens=tokens, cached=cached, blocks=8)
        return Case(workload, system, devices=devices, settings=Settings(strategy, **settings))

    return make


@pytest.fixture(scope="session")
def best():
    """Returns the best result of a quick search, by default for one replica."""

    def search(case, traffic=None, **options):
        defaults = {"engine": "analytic", "replicas": 1} | ({} if traffic else {"count": 2000})
        return capacity(case, traffic, **defaults | options).results[0]

    return search
