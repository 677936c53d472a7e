"""From a workload to a plan, tasks, a Dask graph or a plain loop, and a store. Knows no physics."""
