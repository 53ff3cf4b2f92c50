"""What compiled code needs in order to run: loaders, buffers, threads and devices."""

import os

if os.name != "posix":
    raise ImportError("recurro loads its code through POSIX calls, which Windows lacks: use WSL 2")
