"""Find and weigh the modes of a target before any chain runs. It works on the host, with positions
as the rows of float64 arrays."""
