"""The settings with which the peers are tried. All keep KV in 16 bits, as warmturn does."""

from dataclasses import dataclass

from benchmarks.models import HYBRID_MOE

WARMTURN, IK, LLAMA = "warmturn", "ik_llama.cpp", "llama.cpp"
# Linux often gives huge pages only to a program that asks, and this makes malloc ask.
PEER_VARIABLES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@dataclass(frozen=True)
class Setting:
    """A peer and its options. Settings with the same `layout` of KV can load each other's state."""

    name: str
    engine: str
    options: tuple[str, ...]
    layout: str
    batch_tokens: int = 512  # For a dense model.

    def command(self, arguments, file):
        """The server's command, without any options for slots and caches."""
        program = self.tree(arguments) / "build/bin/llama-server"
        threads = ("-t", arguments.threads, "-tb", arguments.threads)
        # Weights that are read, and not mapped, can lie in huge pages.
        loading = ("--no-mmap",) if self.engine == IK else ("--load-mode", "none")
        # With experts a prompt is one batch, so that each is read once for all of its tokens.
        batch = ("-ub", 2048 if file.model == HYBRID_MOE else self.batch_tokens)
        return [program, "-m", file.path, *threads, *loading, *batch, "--metrics", *self.options]

    def tree(self, arguments):
        """The peer's built source."""
        return arguments.ik_llama_cpp if self.engine == IK else arguments.llama_cpp


# ik_llama.cpp has flash attention and its fused ops on by default, and llama.cpp repacks.
SETTINGS = {
    setting.name: setting
    for setting in (
        Setting("ik-repacked", IK, ("-rtr", "-mqkv", "-muge"), "ik", batch_tokens=256),
        Setting("ik", IK, (), "ik"),
        Setting("llama-flash", LLAMA, ("-fa", "on"), "llama-flash"),
        Setting("llama", LLAMA, ("-fa", "off"), "llama"),
    )
}


def chosen(arguments):
    """The settings that the command line names."""
    return [setting for name, setting in SETTINGS.items() if name in arguments.servers]
