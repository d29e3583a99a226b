"""What this process may really use: a container's limits count, not the host's size."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int | None = None
    free_memory: int | None = None
    """Bytes. WSL2 may withhold either figure."""
    capability: int | None = None
    """The architecture, as 86 for sm_86."""
    driver: str | None = None
    cores: int | None = None
    number: int = field(default=0, compare=False)
    """As `nvidia-smi` numbers it."""
    uuid: str | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        return f"GPU {self.number} ({self.name})"


def visible_only(gpus: Sequence[Gpu]) -> dict[str, str]:
    """CUDA_VISIBLE_DEVICES for exactly these GPUs, in this order. Empty if there are none.

    A GPU is named by its UUID where it has one, as CUDA's numbers can differ from NVML's.
    """
    names = ",".join(gpu.uuid or str(gpu.number) for gpu in gpus)
    return {"CUDA_VISIBLE_DEVICES": names} if gpus else {}


@dataclass(frozen=True)
class Node:
    """What one machine of a cluster offers to Ray."""

    name: str
    cores: int
    cards: int = 0
    """The number of GPUs. The name stays, as it is a key in plan.json and in `check --json`."""


@dataclass(frozen=True)
class Inventory:
    cores: int
    memory: int
    shared_memory: int
    gpus: tuple[Gpu, ...] = ()
    why_no_gpu: str = ""
    is_wsl: bool = False
    is_container: bool = False
    nodes: tuple[Node, ...] = ()
    """The nodes of an existing cluster, if any. The other fields are then totals over them."""
    gpu_warnings: tuple[str, ...] = ()
    """Which GPUs are left out and why, and which will start slowly."""
    thread_limit: int | None = None
    """What `OMP_NUM_THREADS` asks for."""

    @property
    def free_gpu_memory(self) -> int:
        """The least that a GPU has free, or 0 if the driver does not report it."""
        return min((gpu.free_memory or 0 for gpu in self.gpus), default=0)


@dataclass(frozen=True)
class Machine:
    """Reads /proc, /sys and /dev, below a root that tests can replace."""

    root: Path = Path("/")
    has_rootless_engine: bool = False

    @property
    def is_wsl(self) -> bool:
        return "microsoft" in self._read("proc/sys/kernel/osrelease").lower()

    @property
    def is_container(self) -> bool:
        return (self.root / ".dockerenv").exists() or (self.root / "run/.containerenv").exists()

    @property
    def is_rootless(self) -> bool:
        """Whether Docker is rootless. In its containers, root maps to another user of the host."""
        host_id = self._read("proc/self/uid_map").split()[1:2]
        return self.has_rootless_engine or (self.is_container and host_id not in ([], ["0"]))

    @property
    def has_dxg(self) -> bool:
        return (self.root / "dev/dxg").exists()

    def is_on_windows_drive(self, path: Path) -> bool:
        """Judged by the path or by its file system type, since a container sees another path."""
        path = path.resolve()
        rows = (line.split() for line in self._read("proc/self/mounts").splitlines())
        mounts = {Path(row[1].replace("\\040", " ")): row[2] for row in rows}
        kind = next((mounts[each] for each in (path, *path.parents) if each in mounts), "")
        is_drive = bool(re.match(r"/mnt/[a-z](/|$)", str(path))) or kind in ("9p", "drvfs")
        return self.is_wsl and is_drive

    def shows_nvidia_gpu(self) -> bool:
        """Whether there is one, even with no driver. /dev/dxg is no proof: any vendor's has it."""
        for device in self.root.glob("sys/bus/pci/devices/*"):
            is_display = self._read(device / "class").startswith("0x03")
            if is_display and self._read(device / "vendor") == "0x10de":
                return True
        return any(self.root.glob("dev/nvidia[0-9]*"))

    def cores(self) -> int:
        """Usable cores. Ray's count misses cgroup v2's cpusets, and rounds half a core to none."""
        counts = [len(os.sched_getaffinity(0))]
        quotas = [text.split() for text in self._cgroup_values("", "cpu.max")]
        old = (self._cgroup_values("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        for quota, period in [*quotas, *zip(*old, strict=False)]:
            if quota.isdigit():
                counts.append(int(quota) // int(period))
        return max(1, min(counts))

    def memory(self) -> int:
        fields = dict(line.split(":") for line in self._read("proc/meminfo").splitlines())
        limits = self._cgroup_values("", "memory.max")
        limits += self._cgroup_values("memory", "memory.limit_in_bytes")
        available = int(fields["MemAvailable"].split()[0]) * 1024
        return min([available, *(int(limit) for limit in limits if limit.isdigit())])

    def resident_memory(self) -> int:
        """The resident memory of this process, in bytes."""
        return int(self._read("proc/self/statm").split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def shared_memory(self) -> int:
        folder = self.root / "dev/shm"
        return shutil.disk_usage(folder).free if folder.is_dir() else 0

    def _cgroup_values(self, controller: str, name: str) -> list[str]:
        """A setting of this process's cgroup and of each parent. cgroup v2's controller is ''."""
        own = Path()
        for line in self._read("proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
        base = Path("sys/fs/cgroup", controller)
        return [text for each in (own, *own.parents) if (text := self._read(base / each / name))]

    def _read(self, path: str | Path) -> str:
        try:
            return (self.root / path).read_text().strip()
        except OSError:
            return ""
