"""The `pool` executor: stages on Prefect work pools, whose workers share only an object store."""
