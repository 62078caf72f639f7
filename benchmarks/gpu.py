"""On a GPU: a random walk in one kernel against XLA's loop, BlackJAX and TFP; sweeps against THRML.

Rows are printed as they are measured, the most telling first.
"""

import functools
import types

import jax
import numpy as np
from discrete import glass, lattice, row, stepping
from measure import best_times, describe_machine, geometric_mean, installed, print_header, timed
from small_models import small_models
from spin_peers import thrml_gibbs
from step_peers import blackjax_walk, tfp_walk

import jaxmh

KEY = jax.random.key(0)


def microseconds(calls, steps):
    for call in calls.values():
        timed(call)
    return {name: 1e6 * time / steps for name, time in best_times(calls, 3).items()}


def walks(model, chains, draws, thin, peers):
    """Microseconds for a step of all chains, and the back end that ran by default."""
    starts, kernel = jax.numpy.zeros((chains, model.size)), jaxmh.RandomWalk(model.scale)
    begin = functools.partial(jaxmh.start, KEY, model.log_density, starts, kernel)
    started = {name: begin(backend=name) for name in ("auto", "xla")}
    calls = {name: lambda x=x: jaxmh.run(x, draws, thin).draws for name, x in started.items()}
    lengths = [draws, draws]
    for peer in peers:
        # TFP's compilation grows with the draws, while its time for a step stays the same.
        lengths.append(min(draws, 500) if peer is tfp_walk else draws)
        sizes = {"chains": chains, "draws": lengths[-1], "thin": thin}
        case = types.SimpleNamespace(**model._asdict(), **sizes)
        calls[peer] = functools.partial(jax.jit(peer(case)), KEY, starts)
    times = np.array(list(microseconds(calls, thin).values())) / lengths
    return times, jaxmh.run(started["auto"], draws, thin).backend


def main():
    print(describe_machine("blackjax", "tfp-nightly", "thrml"))
    models, gains = small_models(), {}
    print("\nMicroseconds a step of 4096 chains")
    print_header("model", "jaxmh", "XLA's loop", "BlackJAX", "TFP", "gain", "back end")
    for name, model in reversed(models.items()):
        with jax.enable_x64(model.needs_x64):
            draws = 500 if model.scans else 8000
            times, ran = walks(model, 4096, draws, 1, [blackjax_walk, tfp_walk])
        gains[name] = min(times[2:]) / times[0]
        row(name, *(f"{x:.3g}" for x in times), f"{gains[name]:.1f}×", ": ".join(ran))
    scanning = [gain for name, gain in gains.items() if models[name].scans]
    print(f"\nGeometric mean {geometric_mean(list(gains.values())):.1f}×; ", end="")
    print(f"with a scan {geometric_mean(scanning):.1f}×.\n\nThe same of 10⁶ chains")
    print_header("model", "jaxmh", "XLA's loop", "gain")
    for name in ("normal in 10", "eight_schools", "kidscore_momiq"):
        own, xla = walks(models[name], 10**6, 2, 200, [])[0]
        row(name, f"{own:.3g}", f"{xla:.3g}", f"{xla / own:.1f}×")
    if installed("thrml"):
        print("\nSpin updates a nanosecond")
        print_header("model", "jaxmh", "THRML", "gain")
        for name, model in (("lattice", lattice(64)), ("glass", glass(4096))):
            calls = {"jaxmh": stepping(model, jaxmh.SpinSweep(model), 4096, 200)}
            times = microseconds(calls | {"THRML": thrml_gibbs(model, 4096, 200)}, 200)
            own, peer = 4096 * model.num_nodes / 1e3 / np.array(list(times.values()))
            row(name, f"{own:.3g}", f"{peer:.3g}", f"{own / peer:.1f}×")


if __name__ == "__main__":
    main()
