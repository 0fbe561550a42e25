"""Object stores: S3, Google Cloud Storage and Azure Blob Storage, through obstore.

`objects` spools a write to the local disk, and queues it in the `outbox`. That one's thread has
`buckets` check the lease, and `client` make the request. `errors` tells an outage from a refusal.
"""
