"""Links a compiled object into a C program that steps it over frames, and runs that program."""

import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]

_PROGRAM = """
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include "net.h"

/* Memory full of junk, which ends at a page that may not be touched. */
static char *fenced(size_t size) {
    size_t page = 1 << 16, room = (size / page + 2) * page;
    char *start = mmap(0, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(start, 0xff, room);
    mprotect(start + room, page, PROT_NONE);
    return start + room - size;
}

int main(void) {
    size_t sizes[] = {%(sizes)s};
    char *state = fenced(NET_STATE_BYTES), *scratch = fenced(NET_SCRATCH_BYTES), *at[%(count)d];
    for (int n = 0; n < %(count)d; n++) at[n] = fenced(sizes[n]);
    net_reset(state);
    for (int odd = 0;; odd = !odd) { /* Every other frame lies at an odd address. */
        for (int n = 0; n < %(inputs)d; n++)
            if (fread(at[n] - odd, 1, sizes[n], stdin) != sizes[n]) return 0;
        memset(scratch, 0xff, NET_SCRATCH_BYTES);
        int status = net_step(state, scratch, %(arguments)s);
        fwrite(&status, 4, 1, stdout);
        for (int n = %(inputs)d; n < %(count)d; n++) fwrite(at[n] - odd, 1, sizes[n], stdout);
    }
}
"""


def tool(name):
    if platform.system() != "Linux" or not shutil.which(name):
        pytest.skip(f"it needs {name}, on Linux")
    return name


def toolchain(target):
    """The compiler's command, and what goes before the program's name."""
    if target in (None, platform.machine()):
        return [tool("gcc")], []
    return [tool(f"{target}-linux-gnu-gcc"), "-static"], [tool(f"qemu-{target}")]


def stepped(folder, frames, like, target=None):
    """Each frame's status and outputs, by net.o in `folder`. `like` has arrays as the outputs are."""
    header = (folder / "net.h").read_text()
    parameters = re.findall(r"(const )?(\w+) \*(\w+)", re.search(r"int net_step\((.*)\);", header)[1])[2:]
    fields = {
        "sizes": ", ".join(f"NET_{name.upper()}_SIZE * sizeof({kind})" for _, kind, name in parameters),
        "count": len(parameters),
        "inputs": sum(bool(const) for const, _, _ in parameters),
        "arguments": ", ".join(f"(void *)(at[{n}] - odd)" for n in range(len(parameters))),
    }
    (folder / "main.c").write_text(_PROGRAM % fields)
    compiler, emulator = toolchain(target)
    subprocess.run([*compiler, "-std=c99", *STRICT, "main.c", "net.o", "-o", "main"], cwd=folder, check=True)
    fed = b"".join(array.tobytes() for frame in frames for array in frame.values())
    done = subprocess.run([*emulator, folder / "main"], input=fed, capture_output=True, check=True)
    record = np.dtype([("?", np.int32), *((name, y.dtype, y.shape) for name, y in like.items())])
    records = np.frombuffer(done.stdout, record)
    assert len(records) == len(frames)
    return records["?"].tolist(), {name: records[name] for name in like}
