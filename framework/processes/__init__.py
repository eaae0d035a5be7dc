"""Job execution in other processes, and Ray startup."""
