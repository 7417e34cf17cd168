apiVersion: v2
name: harness-broker
description: One endpoint for agent work, with one meter, one gate and checked outcomes.
version: 0.2.0
appVersion: 0.2.0
