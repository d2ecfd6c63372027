"""`tpunb submit`."""
