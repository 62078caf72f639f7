"""Build the API reference from the docstrings: reference.py FOLDER."""

import sys
from pathlib import Path

import pdoc

# Other members of the public classes are for the library's own use.
MEMBERS = {
    "Adapter": "update end_window apply",
    "Constraint": "forward inverse log_jacobian inside",
    "Kernel": "members noise step",
    "Proposal": "traits bind noise propose initial_extra adapter",
    "Chains": "positions num_chains num_steps with_target",
    "FiniteChain": "stationary period spectral_gap distance_to_stationarity asymptotic_variance",
    "Info": "divergent",
    "Result": "summary diagnosis to_arviz",
    "Samples": "converged summary",
    "Statistics": "names count mean variance covariance histogram rhat mcse ess",
}
RETURNED = {"Chains", "Info", "Result", "Samples", "State"}

module = pdoc.doc.Module.from_name("jaxmh")
for name, item in module.members.items():
    if isinstance(item, pdoc.doc.Class):
        shown = MEMBERS.get(name, "").split() + ["__init__"] * (name not in RETURNED)
        item.members = {key: item.members[key] for key in item.members if key in shown}
    elif isinstance(item, pdoc.doc.Variable):
        item.docstring = item.default_value.__doc__

pdoc.render.configure(docformat="google", show_source=False, search=False)
folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
(folder / "index.html").write_text(pdoc.render.html_module(module, {"jaxmh": module}), "utf-8")
