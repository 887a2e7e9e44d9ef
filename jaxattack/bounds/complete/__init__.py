"""Complete verification: branch and bound on the neurons that bound propagation leaves unstable."""
