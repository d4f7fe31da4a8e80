import pytest

from warmturn.engine import machine

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": "5000\n",
    "sys/fs/cgroup/pod/memory.current": "3000\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 2400\nactive_file 100\ninactive_file 500\n",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
}
VERSION_1 = {  # a container sees its own group at the top of the mount
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 600\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_container_limits_count(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.free_memory_bytes(tmp_path) == 2600
    assert machine.usable_cores(tmp_path) == 1


def test_without_linux_interfaces(tmp_path, monkeypatch, make_rig):
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
    assert machine.free_memory_bytes(tmp_path) > 1 << 20
    assert machine.usable_cores(tmp_path) >= 1
    assert len(make_rig("llama", threads=None).run([5, 6]).reply) == 8
