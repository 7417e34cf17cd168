# `broker policy test` runs these. Add a case for each thing that must never be allowed.
- {principal: app, action: submit, object: kind/general, expect: allow}
- {principal: app, action: call, object: tool/read_file, context: {args: {path: notes.txt}}, expect: allow}
- {name: apps manage no keys, principal: app, action: admin, object: keys, expect: deny}
- {name: finance reads no prompts, principal: finance, action: read, object: tasks/apps, expect: deny}
