"""All that runs inside the job. It loads only the standard library."""
