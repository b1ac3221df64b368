"""The HTTP service: its routes, and what every request passes on its way to them."""
