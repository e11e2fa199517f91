"""The sample that `09_check_checkpoint` audits when it is given no checkpoint."""
