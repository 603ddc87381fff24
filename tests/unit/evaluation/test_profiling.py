"""`gmb cost`."""

import json

import pytest

import gmb


@pytest.mark.slow
def test_cost_reports_parameters_memory_and_latency(cli):
    (profile,) = json.loads(cli("cost", "--model=greenspace-segformer", "--json").out)
    parameter_count = sum(parameter.numel() for parameter in gmb.load_model("greenspace-segformer").parameters())
    assert list(profile) == ["model", "architecture", "parameters (M)", "GMAC", "ms a patch", "memory (MB)", "engine"]
    assert profile["parameters (M)"] == parameter_count / 1e6
    assert profile["memory (MB)"] > 2 * profile["parameters (M)"]  # the weights alone, at 16 bits
    assert profile["ms a patch"] > 0
