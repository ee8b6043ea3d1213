"""What the cluster tells of itself: its status, and Prometheus metrics."""
