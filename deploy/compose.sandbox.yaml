# Gives the workers of compose.yaml a sandbox, for the shell, command checks and CLI agents.
# bubblewrap makes namespaces and mounts /proc, which Docker's defaults forbid. The workers still have no capabilities.
services:
  worker:
    security_opt: [seccomp=deploy/seccomp.json, apparmor=unconfined, systempaths=unconfined]
