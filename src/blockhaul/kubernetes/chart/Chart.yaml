apiVersion: v2
name: blockhaul
description: Backups of PVCs and KubeVirt VMs with changed-block tracking, and blockhaul's hub and gateway
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
