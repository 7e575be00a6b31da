import os

# OpenMP's threads spin while they wait. On a machine that has other work, that makes the model tests four times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
