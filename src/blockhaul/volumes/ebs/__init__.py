"""Amazon EBS snapshots, read and written through the EBS direct APIs."""
