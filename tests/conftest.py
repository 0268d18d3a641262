import os

# Test processes run side by side, and BLAS threads would only fight them for the processors.
os.environ.setdefault("OMP_NUM_THREADS", "1")
