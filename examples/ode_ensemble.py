"""Steps many damped pendulums with one captured graph, and finds when each first swings through the bottom.

python examples/ode_ensemble.py [trajectories]

It runs on a GPU if there is one and else on the CPU, and needs SciPy to check a sample.
"""

import sys
import time

import numpy as np
import sympy as sp
from scipy.integrate import solve_ivp

import alkajit

COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 10**6
END, TOLERANCE = 10.0, 1e-9
# The Dormand-Prince Runge-Kutta pair of orders 5 and 4. The last stage is at the new state.
STAGE_WEIGHTS = [
    [1 / 5],
    [3 / 40, 9 / 40],
    [44 / 45, -56 / 15, 32 / 9],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
]
ERROR_WEIGHTS = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]

y, y_new = sp.symbols("angle speed"), sp.symbols("new_angle new_speed")
damping, t, dt, t_event, error, old, new = sp.symbols("damping t dt t_event error old new")
rhs = sp.Matrix([y[1], -sp.sin(y[0]) - damping * y[1]])
event = y[0]


def at(point, expr):
    return expr.xreplace(dict(zip(y, point, strict=True)))


# Each stage refers to the earlier ones. Nothing is expanded, so they stay common subexpressions.
slopes = [rhs]
for weights in STAGE_WEIGHTS:
    stage = sp.Matrix(y) + dt * sp.Matrix.hstack(*slopes) * sp.Matrix(weights)
    slopes.append(at(stage, rhs))
estimate = dt * sp.Matrix.hstack(*slopes) * sp.Matrix(ERROR_WEIGHTS)

# The fraction of the step at which the event function is 0, by inverse cubic Hermite interpolation.
change, rate = at(y_new, event) - event, sp.Matrix([event]).jacobian(y).dot(rhs)
linear = -event / change
bend_before, bend_after = (change / (dt * slope) - 1 for slope in (rate, at(y_new, rate)))
fraction = linear + linear * (1 - linear) * ((1 - linear) * bend_before - linear * bend_after)
accepted = error <= 1
first_crossing = accepted & (t_event > END) & (event * at(y_new, event) <= 0)

try_step = alkajit.lambdify([y, damping, dt], [sp.Array(list(stage)), sp.Array(list(estimate))])
weighted = alkajit.lambdify([error, old, new], error / (TOLERANCE * (1 + sp.Max(abs(old), abs(new)))))
identity = alkajit.lambdify([old], old)
locate = alkajit.lambdify(
    [t_event, y, y_new, damping, error, t, dt],
    sp.Piecewise((t + dt * fraction, first_crossing), (t_event, True)),
)
commit = alkajit.lambdify([old, new, error], sp.Piecewise((new, accepted), (old, True)))
happened = alkajit.lambdify([t_event], t_event <= END)

rng = np.random.default_rng(0)
starts, host_dampings = rng.uniform([[0.5], [-0.5]], [[2.5], [0.5]], (2, COUNT)), rng.uniform(0.1, 0.5, COUNT)
on_gpu = alkajit.device_count() > 0
place, fetch = (alkajit.to_device, alkajit.DeviceArray.numpy) if on_gpu else (np.array, np.asarray)
states, dampings, event_times = map(place, (starts, host_dampings, np.full(COUNT, np.inf)))

now, step = 0.0, 1.0
with alkajit.capture() as graph:
    trials, errors = try_step(states, dampings, step)
    worst = identity.max(weighted.norm(errors, states, trials, axis=0))
    # These two read `worst` on the device, and change nothing if the step is rejected.
    locate(event_times, states, trials, dampings, worst, now, step, out=event_times)
    commit(states, trials, worst, out=states)
    event_count = happened.sum(event_times)
try_node, _, _, locate_node, _, _ = graph.nodes

start, launches = time.perf_counter(), 0
while now < END:
    step = min(step, END - now)
    try_node.update(states, dampings, step)
    locate_node.update(event_times, states, trials, dampings, worst, now, step)
    graph.launch()
    launches += 1
    error_ratio = float(worst)
    if not np.isfinite(error_ratio):
        sys.exit(f"The solution is not finite at t = {now}.")
    if error_ratio <= 1:
        now += step
    step *= np.clip(0.9 * max(error_ratio, 1e-9) ** -0.2, 0.2, 5)
seconds = time.perf_counter() - start
print(f"{COUNT:,} trajectories on the {'GPU' if on_gpu else 'CPU'}: {launches} launches in {seconds:.2f} s.")

earliest = int(fetch(identity.argmin(event_times)))
states, event_times = fetch(states), fetch(event_times)
print(f"{fetch(event_count):,} had their event, number {earliest} first, at t = {event_times[earliest]:.6f}.")

scipy_rhs, scipy_event = (sp.lambdify([t, y, damping], expr) for expr in (list(rhs), event))
options = {"method": "DOP853", "events": scipy_event, "rtol": 1e-12, "atol": 1e-12}
differences = []
for i in [earliest, *rng.integers(COUNT, size=20)]:
    solution = solve_ivp(scipy_rhs, (0, END), starts[:, i], args=(host_dampings[i],), **options)
    differences.append(
        [abs(states[:, i] - solution.y[:, -1]).max(), event_times[i] - solution.t_events[0][0]]
    )
in_states, in_times = np.abs(differences).max(axis=0)
print(f"Largest differences from solve_ivp: {in_states:.1e} in final states, {in_times:.1e} in event times.")
if not (in_states < 1e-7 and in_times < 1e-5):
    sys.exit("They are too large.")
