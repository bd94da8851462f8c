"""Prepared datasets: the shard format, the sampling plan, the Ray Data stream, embedding."""
