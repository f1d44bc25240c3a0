"""Finds a pendulum's period twice with SciPy: by `solve_ivp` with a compiled Jacobian, and by `quad`.

python examples/pendulum_period.py [amplitudes]

These solvers ask for one point at a time, so they run on the CPU. ode_ensemble.py has ODEs on a GPU.
"""

import sys

import numpy as np
import sympy as sp
from scipy.integrate import quad, solve_ivp
from scipy.special import ellipk

import alkajit

COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 8

t, angle, speed, amplitude = sp.symbols("t angle speed amplitude")
state, rates = [angle, speed], [speed, -sp.sin(angle)]
rhs = alkajit.lambdify([t, state], rates)
jacobian = rhs.jacobian(state)
at_bottom = alkajit.lambdify([t, state], angle)
at_bottom.terminal = True

# By the conservation of energy. It is singular where the pendulum turns, which quad copes with.
slowness = 1 / sp.sqrt(2 * (sp.cos(angle) - sp.cos(amplitude)))
integrand = alkajit.lambdify([angle, amplitude], slowness).low_level_callable()

print(f"{'amplitude':>9}{'solve_ivp':>15}{'quad':>15}{'exact':>15}")
for start in np.linspace(0.2, 3, COUNT):
    swing = solve_ivp(
        rhs, (0, 10), [start, 0], "Radau", jac=jacobian, events=at_bottom, rtol=1e-9, atol=1e-12
    )
    stepped = 4 * swing.t_events[0][0]
    integrated = 4 * quad(integrand, 0, start, args=(start,))[0]
    exact = 4 * ellipk(np.sin(start / 2) ** 2)
    print(f"{start:9.2f}{stepped:15.8f}{integrated:15.8f}{exact:15.8f}")
    if not np.allclose([stepped, integrated], exact, rtol=1e-7):
        sys.exit("They differ.")
