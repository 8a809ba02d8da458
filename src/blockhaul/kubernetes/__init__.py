"""Backups of PVCs and KubeVirt VMs: the operator decides, and movers carry the data."""
