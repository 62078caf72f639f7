"""Tools that know nothing of sampling: pytrees, arrays, inputs, graphs and devices."""
