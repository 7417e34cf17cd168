"""The adapters that ship with the broker. Like any other, they import only `broker.executor`."""
