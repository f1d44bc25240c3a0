"""Renders a slice through a superposition of hydrogen orbitals, on a GPU if there is one.

python examples/orbital.py [pixels along a side] [image file]

It needs Matplotlib to write the image.
"""

import sys

import numpy as np
import sympy as sp
from matplotlib.image import imsave
from sympy.physics.hydrogen import Psi_nlm

import alkajit

SIDE = int(sys.argv[1]) if len(sys.argv) > 1 else 2048
PATH = sys.argv[2] if len(sys.argv) > 2 else "orbital.png"
REACH, TIME = 70, 100.0  # in atomic units
STATES = [(4, 3, 1), (5, 2, 1)]  # they have the same m, so that the density is the same all around the z axis

x, z, t, phi, theta = sp.symbols("x z t phi theta", real=True)
r = sp.Symbol("r", positive=True)
psi = sum(Psi_nlm(n, ell, m, r, phi, theta) * sp.exp(sp.I * t / (2 * n**2)) for n, ell, m in STATES)
psi = psi.subs({r: sp.sqrt(x**2 + z**2), theta: sp.atan2(abs(x), z), phi: 0}) / sp.sqrt(len(STATES))
density = sp.Abs(psi, evaluate=False) ** 2  # complex inside, real outside

on_gpu = alkajit.device_count() > 0
place, fetch = (alkajit.to_device, alkajit.DeviceArray.numpy) if on_gpu else (np.asarray, np.asarray)
step = 2 * REACH / SIDE
axis = (np.arange(SIDE) + 0.4) * step - REACH  # avoids the nucleus, where the angle is undefined
row, column = place(axis), place(axis.reshape(-1, 1))  # they broadcast, so no grid is stored

image = fetch(alkajit.lambdify([x, z, t], density)(row, column, TIME))
imsave(PATH, np.sqrt(image), cmap="inferno", origin="lower")
print(f"Rendered {SIDE} x {SIDE} pixels on the {'GPU' if on_gpu else 'CPU'}, to {PATH}.")

# Each pixel stands for half a ring around the z axis.
total = fetch(alkajit.lambdify([x, z, t], sp.pi * abs(x) * density).sum(row, column, TIME)) * step**2
difference = max(
    abs(image[i, j] - abs(complex(psi.evalf(30, subs={x: axis[j], z: axis[i], t: TIME}))) ** 2)
    for i, j in np.random.default_rng(0).integers(SIDE // 4, 3 * SIDE // 4, size=(10, 2))
)
print(f"Total probability: {total:.4f}.")
print(f"Largest difference from SymPy: {difference / image.max():.1e} of the peak.")
if not (abs(total - 1) < 0.01 and difference < 1e-12 * image.max()):
    sys.exit("That is wrong, or the pixels are too few to add up to 1.")
