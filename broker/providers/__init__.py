"""Model providers: their formats, endpoints, deployments and prices."""
