"""The checks that dev/gpu_check.py runs."""
