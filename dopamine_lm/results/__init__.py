"""Learning curves of runs, sweeps and published results, with their statistics and figures."""
