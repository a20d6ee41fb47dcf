"""`wagid serve`: WAGI modules over HTTP without Kubernetes, as the `wagi` server has them."""
