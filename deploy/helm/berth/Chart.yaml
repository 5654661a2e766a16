apiVersion: v2
name: berth
description: Berth, a GPU cluster scheduler. Installs its CRDs and its operator, and a GPUManager.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
