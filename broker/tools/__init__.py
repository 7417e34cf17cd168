"""The catalogue of tools, and the gate that every call passes."""
