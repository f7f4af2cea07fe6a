"""What the workers of a job do. Nothing here knows of Beam, or of the runner.

`batch` holds the steps over one batch of rows. The other modules run them over one task: each
takes the job, the task and a function that reports progress, and yields small results.
"""
