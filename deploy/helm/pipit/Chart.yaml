apiVersion: v2
name: pipit
description: A fast, reproducible inference server for small models
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
