"""Users' functions, traced once into a program and its data."""
