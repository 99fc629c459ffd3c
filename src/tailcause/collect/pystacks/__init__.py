"""Python stacks, read from a job's memory while it runs. No thread of ours is in the job.

`source` decides when, `process` which threads, `interpreter` finds them and walks their frames, and
`memory` and `code` read objects. The memory is untrusted, and changes as it is read.
"""
