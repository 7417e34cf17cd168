"""The broker's tools and their results as MCP has them on the wire. It needs no SDK."""

from broker.executor import Json, ToolResult, ToolSpec


def listed(spec: ToolSpec, prefix: str = "") -> Json:
    return {"name": prefix + spec.name, "description": spec.description, "inputSchema": spec.parameters}


def called(result: ToolResult) -> Json:
    images = [{"type": "image", "data": image.base64, "mimeType": image.media_type} for image in result.images]
    return {"content": [{"type": "text", "text": result.text}, *images], "isError": result.is_error}
