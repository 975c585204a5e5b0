apiVersion: v2
name: triggerd
description: triggerd as your application's sidecar, or as a server that pods share
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
