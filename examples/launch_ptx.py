"""Dumps a kernel with `alkajit ptx`, and launches the file with cuda.core, without importing alkajit.

python examples/launch_ptx.py [points] [PTX file]
"""

import ctypes
import subprocess
import sys

import numpy as np

COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 10**6
PATH = sys.argv[2] if len(sys.argv) > 2 else "kernel.ptx"

# The build step, which needs no GPU.
command = ["ptx", "sin(x)*cos(y)", "sqrt(x**2 + y**2)", "--vars", "x,y", "-o", PATH]
subprocess.run([sys.executable, "-m", "alkajit", *command], check=True)
print(f"Wrote {PATH}.")

try:
    from cuda.core import Device, LaunchConfig, LegacyPinnedMemoryResource, ObjectCode, launch

    device = Device(0)
    device.set_current()
except Exception as error:  # which one depends on what is missing: the package, the driver or the GPU
    print(f"There is no GPU to launch it on ({type(error).__name__}).")
    sys.exit()

kernel = ObjectCode.from_ptx(PATH).get_kernel("alkajit_eval")
stream = device.create_stream()

# Each input and output is one row. A kernel can use pinned memory, so nothing needs copying.
Rows = ctypes.c_double * COUNT * 2
in_buffer, out_buffer = (LegacyPinnedMemoryResource().allocate(ctypes.sizeof(Rows)) for _ in range(2))
inputs, outputs = (np.asarray(Rows.from_address(int(buffer.handle))) for buffer in (in_buffer, out_buffer))
inputs[:] = x, y = np.random.default_rng(0).uniform(-5, 5, (2, COUNT))
outputs[:] = np.nan

# Any one-dimensional launch covers all the points.
launch(stream, LaunchConfig(grid=256, block=128), kernel, out_buffer, in_buffer, np.uint64(COUNT))
stream.sync()
difference = abs(outputs - [np.sin(x) * np.cos(y), np.hypot(x, y)]).max()
in_buffer.close()
out_buffer.close()

print(f"Launched it on {COUNT:,} points. Largest difference from NumPy: {difference:.1e}.")
if not difference < 1e-14:
    sys.exit("That is too large.")
