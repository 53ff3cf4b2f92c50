"""The default number of threads respects control groups."""

import pytest

from recurro.runtime.os import cpu_quotas

SYSTEMS = {
    "version 2": ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [2]),
    "a container": ("0::/", {"cpu.max": "400000 100000"}, [4]),
    "version 1": ("4:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, [3]),
    "no limit": ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_quotas_are_read_from_the_group_and_those_above_it(system, tmp_path):
    membership, files, expected = SYSTEMS[system]
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quotas(tmp_path, tmp_path / "membership") == expected
