"""Running an elementwise function of arrays as one kernel on a CPU."""
