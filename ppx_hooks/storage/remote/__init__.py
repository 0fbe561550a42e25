"""Object stores: S3, Google Cloud Storage and Azure Blob Storage, through obstore.

A write goes from an `objects.ObjectLocation` into a `spool` on the local disk, and waits in the
`outbox`. Its thread has `buckets` check the lease, and `client` make the request. `errors` decides
whether a failure is an outage, which is retried.
"""
