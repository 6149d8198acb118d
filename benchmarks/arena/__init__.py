"""A comparison of Ray Tune searchers on real tuning tasks, on a simulated clock."""
