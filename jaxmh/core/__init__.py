"""The protocols, states, noise and the accept step."""
